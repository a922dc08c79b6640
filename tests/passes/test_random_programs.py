"""Random programs in which fusions meet, so that a pass finds calls that are edited already."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_fx
from tests.helpers import Layer, assert_matches, compiled, simulate

WIDTH = 16
# In these, {x} and {y} are earlier values, {a} and {b} new linears, and {v} and {w} vectors.
NORMS = [
    "F.layer_norm({x}, (WIDTH,), {v}, {w})",
    "F.layer_norm({x}, {x}.shape[-1:])",
    "F.rms_norm({x}, (WIDTH,), {v}, 0.01)",
    "{v} * ({x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 0.01))",
    "F.layer_norm({x}, (WIDTH,)) * (1 + {y}[:, :1]) + {y}[:, -1:]",
]
GATES = ["F.silu({a}({x})) * {b}({x})", "{b}({x}) * F.gelu({a}({x}) + {v})"]
LINEARS = [
    "{a}({x})",
    "{a}({x}) + {v}",
    "F.relu({a}({x}))",
    "{y} + {a}({x})",
    "F.gelu({a}({x})) + {y}",
    "{a}({x}).add_({y})",
    "{a}({x}) + {b}({x})",
    "{a}({x}.reshape(-1, WIDTH)).view({x}.shape) + {y}",
    "spelled('einsum', {x}, {a}.weight) + {v}",
    "F.relu(spelled('heads', {x}, {a}.weight))",
    "{y} + spelled('left', {x}, {a}.weight)",
    "checkpoint(lambda h: F.gelu({a}(h)) + {y}, {x}, use_reentrant=False)",
]
SPELLINGS = {
    "einsum": lambda x, w: torch.einsum("...i,oi->...o", x, w),
    "heads": lambda x, w: torch.einsum("btk,hdk->bthd", x, w.view(2, -1, WIDTH)).flatten(2),
    "left": lambda x, w: (w @ x.mT).mT.contiguous(),
}
OTHERS = ["{x} * {x}", "{x} + {y}", "{x} * {y}", "{x} * {v}"]
FUSIONS = {"bias", "relu", "gelu", "gate", "siblings", "residual", "rms_prenorm", "layer_prenorm"}


def spelled(name, x, weight):
    """The reference knows only `F.linear`."""
    return SPELLINGS[name](x, weight) if torch.compiler.is_compiling() else F.linear(x, weight)


class Program:
    """Straight-line code. Each step reads recent values, so they form chains and share inputs."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.values, self.lines, self.parts = ["x"], [], {}
        self.unread = set()
        self.gated = []  # the layers that must be fused as gates
        for _ in range(self.random.randint(3, 7)):
            kind = self.random.choices([NORMS, GATES, LINEARS, OTHERS], [5, 1, 3, 1])[0]
            self.add(self.random.choice(kind), self.recent_value())
        # A norm is fused only if linears alone read it, so no value is returned as it is.
        read_twice = [value for value in self.values if self.random.random() < 0.4]
        ends = sorted(self.unread) + read_twice
        self.random.shuffle(ends)
        outputs = [self.add(self.random.choice(LINEARS[:3] + GATES), value) for value in ends]
        self.lines.append(f"return [{', '.join(outputs)}]")
        self.source = "\n    ".join(["def forward(m, x):", *self.lines])

    def recent_value(self):
        return self.random.choice(self.values[-2:])

    def add(self, template, x):
        number = len(self.values)
        names = {"x": x, "y": self.recent_value()}
        for letter in "abvw":
            if f"{{{letter}}}" in template:
                is_linear = letter in "ab"
                part = nn.Linear(WIDTH, WIDTH, letter == "b") if is_linear else torch.randn(WIDTH)
                self.parts[f"{letter}{number}"] = part
                names[letter] = f"m.{letter}{number}"
        if template in GATES:
            self.gated += [f"a{number}", f"b{number}"]
        self.unread -= {names[letter] for letter in "xy" if f"{{{letter}}}" in template}
        self.values.append(value := f"h{number}")
        self.unread.add(value)
        self.lines.append(f"{value} = {template.format(**names)}")
        return value

    def model(self):
        scope = {
            "torch": torch,
            "F": F,
            "WIDTH": WIDTH,
            "spelled": spelled,
            "checkpoint": checkpoint,
        }
        exec(self.source, scope)
        return Layer(scope["forward"], **self.parts)


def assert_same_outputs(fast, model, shape):
    """A fused norm can flip a rounding that is nearly a tie, but not for three inputs in a row."""
    for attempts_left in (2, 1, 0):
        x = torch.randn(shape) + 1
        try:
            for got, expected in zip(fast(x), simulate(model, x), strict=True):
                assert_matches(got, expected)
            return
        except AssertionError:
            if not attempts_left:
                raise


def fusions_in(seed, dynamic):
    """Check one program against the FP8 reference, and return what was fused in it."""
    torch.manual_seed(seed)
    torch.compiler.reset()
    program = Program(seed)
    print(f"# seed {seed}\n{program.source}")  # pytest shows it after a failure.
    model = program.model()
    fast = compiled(model, dynamic=dynamic, fullgraph=True, strict=True)
    tokens = 1 if seed % 3 == 0 else 3  # With one, a value has the shape of a sample's scale.
    for samples in (2, 5) if dynamic else (2,):
        assert_same_outputs(fast, model, (samples, tokens, WIDTH))
    layers = fp8_fx.report(fast).layers
    assert all("gate" in layers[name].fused for name in program.gated)
    for layer in layers.values():
        assert sum(fusion.endswith("prenorm") for fusion in layer.fused) <= 1
    return {fusion for layer in layers.values() for fusion in layer.fused}


@pytest.mark.quick_cases(r".*False")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 300, 15))]
)
@torch.no_grad()
def test_random_programs_match_the_reference(first_seed, dynamic):
    fused = set()
    for seed in range(first_seed, first_seed + 15):
        fused |= fusions_in(seed, dynamic)
    assert fused >= FUSIONS
