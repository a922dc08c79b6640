"""A script, since it needs Triton's compiler and the other tests use its interpreter."""

import torch
import triton
from torch.utils._pytree import tree_map

from benchmarks.cases import ADA, BF16, GROUPED, Case, using
from benchmarks.launching import stand_in_driver
from fp8_fx.kernels.devices import H100
from fp8_fx.tuning.probe import exact_operands
from fp8_fx.tuning.select import candidates

CASES = [
    Case("split-k", 1, 8192, (64,), options={"residual": BF16}),
    Case("tma-siblings", 48, 128, (64, 32), options={"biases": (None, BF16), "norm": ADA}),
    Case("experts", 9, 128, (64,), options=using("nvfp4", **GROUPED)),
]


def plain(argument):
    """Hooks that nothing listens to, and their metadata, are as good as None."""
    if type(argument).__name__ in ("LazyDict", "HookChain"):
        return None
    return argument.data_ptr() if torch.is_tensor(argument) else argument


def check(launcher, operands, notes):
    made = launcher.allocate(operands)
    launcher.allocate = lambda _: made  # So that both launches get the same addresses.
    run, ordinary = launcher.kernel.run, []
    launcher.kernel.run = lambda *args, **kwargs: ordinary.append(1) or run(*args, **kwargs)
    for _ in range(3):
        launcher(operands)
    assert len(ordinary) == 1 and len(notes) == 3
    assert (
        tree_map(plain, notes.pop()) == tree_map(plain, notes.pop()) == tree_map(plain, notes.pop())
    )
    heard = []
    triton.knobs.runtime.launch_enter_hook.add(heard.append)
    launcher(operands)
    assert triton.knobs.runtime.launch_enter_hook in notes.pop()
    triton.knobs.runtime.launch_enter_hook.remove(heard.append)
    # A pointer that is aligned differently needs another build.
    scale = operands.scales[0]
    shifted = scale.new_empty(scale.numel() + 1)[1:].view_as(scale)
    if hasattr(launcher, "tile") and launcher.problem.residual:
        launcher(operands._replace(scales=[shifted]))
        assert len(ordinary) == 2 and notes.pop()
    launcher.kernel.run = run


if __name__ == "__main__":
    notes = []
    with stand_in_driver(lambda *arguments: notes.append(arguments)):
        for case in CASES:
            operands = exact_operands(case.problem, case.size, torch.device("cpu"))
            (fused, *_), (split, *_) = (
                candidates(case.problem, H100, kernel).values() for kernel in ("fused", "split")
            )
            check(fused, operands, notes)
            check(split.quantize, operands, notes)
    print("same")
