import functools
import os
import re
import subprocess
import sys
import threading
import weakref
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

import fp8_fx
from fp8_fx import ops
from fp8_fx.ops import dispatch
from fp8_fx.weights import copies

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=ROOT, **variables):
    """What another process prints. It gets `variables` beside this one's environment."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, text=True, cwd=cwd, env=os.environ | variables)


def snippets(page):
    """The Python examples of a Markdown file."""
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def launch_count():
    """How often the FP8 op has multiplied by a weight in this process."""
    return _launches


def _counting(codes, real=dispatch.usage_of):
    global _launches
    _launches += 1
    return real(codes)


_launches, dispatch.usage_of = 0, _counting


def compiled(model, *, dynamic=None, fullgraph=False, runs_fp8=True, **options):
    """With `runs_fp8`, a call fails unless a graph was rewritten and the FP8 op ran."""
    fast = torch.compile(
        model, backend="fp8_fx", dynamic=dynamic, fullgraph=fullgraph, options=options or None
    )
    if not runs_fp8:
        return fast
    target, rewritten, thread = weakref.ref(fast), [], threading.local()

    def start(*_):
        thread.before = launch_count()

    def check(_module, inputs, _output):
        replays = "mode" in options and DEVICE.type == "cuda"  # A CUDA graph runs no Python.
        empty = any(torch.is_tensor(each) and not each.numel() for each in inputs)
        assert launch_count() > thread.before or replays or empty, "the FP8 op did not run"
        if not rewritten:
            layers = fp8_fx.report(target()).layers.values()
            rewritten.extend(each.name for each in layers if each.scheme and each.flops)
            rewritten.extend(fp8_calls(target()))  # A layer may call the op itself.
        assert rewritten or empty, "no graph was rewritten"

    if isinstance(fast, nn.Module):
        fast.register_forward_pre_hook(start)
        fast.register_forward_hook(check)
        return fast

    @functools.wraps(fast)
    def checked(*args, **kwargs):
        start()
        result = fast(*args, **kwargs)
        check(fast, args, result)
        return result

    return checked


def _e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _e2m1(values):
    grid = values.new_tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])  # Even codes first, to win ties.
    return grid[(values.abs().clamp(max=6)[..., None] - grid).abs().argmin(-1)] * values.sign()


def rotation(size):
    four = (torch.ones(4, 4) - 2 * torch.eye(4).flip(1)).double() / 2
    return torch.ones(1, 1).double() if size == 1 else torch.kron(four, rotation(size // 4))


def _rotated_in_fp32(values, size):
    """`values @ rotation(size) / sqrt(size)`, in the order of sums that decides near-ties."""
    index = torch.arange(values.shape[-1], device=values.device)
    for stride in (1, 4, 16, 64)[: size.bit_length() // 2]:
        digit, first = index // stride % 4, index - index // stride % 4 * stride
        own, other = (first + stride * (digit & 2 ^ half) for half in (0, 2))
        values = values / 4
        pair = values[..., own] + values[..., own + stride]
        values = pair + (values[..., other] - values[..., other + stride]) * (1 - 2 * (digit % 2))
    return values


def _scale(amax, limit=448):
    return (amax.clamp(min=2.0**-117 * limit / 448).double() / limit).float()


def rounded(values, scheme="rowwise", height=1, static=None, ue8m0=False):
    """The values as a scheme holds them, in float64. Written apart from the package's reference."""
    values = values.detach().float()
    if not values.numel():
        return values.double()
    largest = values.abs().nan_to_num(0, 0).max()
    if scheme.startswith("nvfp4"):
        scale = _scale(largest, 2688) if static is None else static
        groups = (values * (1 / scale)).unflatten(-1, (-1, 16))
        blocks = _e4m3(groups.abs().amax(-1, keepdim=True) * (1 / 6))
        codes = _e2m1((groups * (1 / blocks)).nan_to_num(0, 0, 0))
        return (codes * blocks).flatten(-2).double() * scale.double()
    if scheme.startswith("mx"):
        groups, four = values.unflatten(-1, (-1, 32)), "fp4" in scheme
        scale = _scale(groups.abs().amax(-1, keepdim=True), 6 if four else 448)
        scale = scale.double().log2().ceil().exp2()
        return ((_e2m1 if four else _e4m3)((groups / scale).float()) * scale).flatten(-2)
    if scheme.startswith("int8"):
        groups = [
            size for size in (256, 64, 16) if scheme == "int8" and values.shape[-1] % size == 0
        ]
        matrix = rotation(max(groups, default=1)).to(values.device)
        rotated = _rotated_in_fp32(values, len(matrix))
        scale = _scale(rotated.abs().amax(-1, keepdim=True), 127)
        codes = (rotated * (1 / scale)).round().double()
        return (
            (codes.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)
            * scale
            * len(matrix) ** 0.5
        )
    if scheme.startswith("blockwise"):
        rows = values.reshape(-1, values.shape[-1]).split(height)
        amax = [[b.abs().max().expand_as(b) for b in row.split(128, 1)] for row in rows]
        scale = _scale(torch.cat([torch.cat(row, 1) for row in amax]).view(values.shape))
        scale = scale.double().log2().ceil().exp2().float() if ue8m0 else scale
    elif scheme == "tensorwise":
        scale = _scale(largest) if static is None else static
    else:
        scale = _scale(values.abs().amax(-1, keepdim=True))
    return _e4m3(values * (1 / scale)).double() * scale.double()


def fp8_linear(x, weight, bias=None, scheme="rowwise", static=None, ue8m0=False):
    exact = scheme.endswith("weight_only")
    inputs = x.detach().double() if exact else rounded(x, scheme, 1, static, ue8m0)
    y = inputs @ rounded(weight, scheme, 128, None, ue8m0).T
    return (y if bias is None else y + bias.detach().double()).to(x.dtype)


class Simulation(TorchFunctionMode):
    """Runs an unchanged model with `fp8_linear` for each product, except with `spared` weights."""

    def __init__(self, *spared, scheme="rowwise"):
        self.spared, self.scheme = spared, scheme

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.linear and not any(args[1] is each for each in self.spared):
            return fp8_linear(*args, **kwargs, scheme=self.scheme)
        if func is torch.addmm and not any(args[2] is each for each in self.spared):
            return fp8_linear(args[1], args[2].T, args[0], self.scheme)
        return func(*args, **kwargs)


def simulate(model, *args, spared=(), scheme="rowwise", **kwargs):
    with torch.no_grad(), Simulation(*spared, scheme=scheme):
        return model(*args, **kwargs)


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def assert_matches(got, expected, size=None):
    """Within rounding, which is far closer than the unquantized result would be.

    Rounding goes with the `size` of the sums, for which a row's largest output stands by default.
    """
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.numel():
        # FP8 tensor cores keep about 13 bits while they add.
        noise = 2**-10 if got.is_cuda else 2**-19
        room = noise * (expected.double().abs().amax(-1, keepdim=True) if size is None else size)
        room = room + torch.finfo(got.dtype).eps * expected.double().abs()
        room = room + torch.finfo(got.dtype).smallest_normal
        excess = (got.double() - expected.double()).abs() / room
        assert excess.max() <= 1, f"off by {excess.max():.3g} times the tolerance"


class Layer(nn.Module):
    """A module made of a function of (self, *inputs) and named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(*sizes):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in pairwise(sizes)))


def schemes(fast):
    """The scheme in which a rewritten graph has run each layer. Being converted is not enough."""
    layers = fp8_fx.report(fast).layers
    return {name: x.scheme if x.kernel and x.flops else None for name, x in layers.items()}


def fp8_calls(fast):
    graphs = [each.after.graph for each in fp8_fx.report(fast).graphs]
    return [node for graph in graphs for node in graph.nodes if node.target is ops.linear]


def dynamo_graphs():
    return counters["stats"]["unique_graphs"]


def record_launches(monkeypatch):
    """A list that gets the name and arguments of each Triton launch."""
    from fp8_fx.kernels.launch.launcher import Launcher
    from fp8_fx.kernels.triton import linear

    launches = []
    for name in ("fp8_linear", "fp8_quantize"):
        kernel = getattr(linear, name)

        def run(*args, name=name, real=kernel.run, names=kernel.arg_names, **kwargs):
            if not kwargs["warmup"]:
                arguments = dict(zip(names, args, strict=True))
                launches.append(SimpleNamespace(name=name, arguments=arguments))
            return real(*args, **kwargs)

        monkeypatch.setattr(kernel, "run", run)

    def ordinary_launch(launcher, operands, real=Launcher.launch):
        """A launcher that has kept a build would go straight to the driver."""
        launcher.builds.clear()
        launcher.launches.clear()
        return real(launcher, operands)

    monkeypatch.setattr(Launcher, "launch", ordinary_launch)
    return launches


def count_packings(monkeypatch):
    """A list that grows each time a weight is quantized."""
    packings, real = [], copies.quantize_weight
    monkeypatch.setattr(copies, "quantize_weight", lambda *args: packings.append(1) or real(*args))
    return packings
