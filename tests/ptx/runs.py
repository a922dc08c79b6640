"""Which builds are executed: a sample for CI, and the slow rest."""

import functools
import itertools
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

from benchmarks.cases import BF16, F16, GPUS, Case, using
from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.tuning import check
from fp8_fx.tuning.select import candidates
from tests.kernels.cases import CASES
from tests.ptx.bridge import executing

ARCHS = ("sm_80", "sm_89", "sm_90", "sm_120")
CPU = torch.device("cpu")
_BY_NAME = {case.name: case for case in CASES}
# Tokens, K and N. The last tiles are partly filled, and K is long enough to reuse every buffer.
SHAPES = {"decode": (1, 4352, 80), "few": (50, 1312, 70), "many": (135, 864, 144)}


@dataclass
class Run:
    arch: str
    case: Case
    candidate: str = ""  # a word of its name; without one, the default runs

    def __str__(self):
        return "-".join(filter(None, [self.arch, self.case.name, self.candidate]))

    @property
    def gpu(self):
        """With two processors, many tokens reach the large tiles, and programs loop over them."""
        return replace(GPUS[self.arch], processors=2) if self.case.tokens > 64 else GPUS[self.arch]

    def runners(self):
        runners = candidates(self.case.problem, self.gpu, "auto")
        runners.pop("scaled_mm", None)  # Its product is cuBLAS's.
        return runners

    def runner(self):
        wanted = set(self.candidate.split())
        return next(x for name, x in self.runners().items() if wanted <= set(name.split()))

    def mismatch(self, runner=None, seed=0):
        """How it differs from the reference, if it does. Call it while `executing`."""
        # Otherwise the operands would depend on which tests ran before.
        with mock.patch.object(check, "_seeds", itertools.count(seed)):
            return check.mismatch(self.case.problem, self.case.size, CPU, runner or self.runner())


def named(arch, name, candidate=""):
    return Run(arch, _BY_NAME[name], candidate)


def shaped(arch, scheme, shape, candidate=""):
    tokens, K, N = SHAPES[shape]
    return Run(arch, Case(f"{scheme}-{shape}", tokens, K, (N,), options=using(scheme)), candidate)


def looping(candidate=""):
    """On sm_90, with so many tiles that each program loops over some, and TMA stores them."""
    return Run("sm_90", Case("rowwise-looping", 135, 864, (272,)), candidate)


def can_run(arch, problem):
    """A card without FP8 runs the weight-only form of a scheme in its place."""
    return GPUS[arch].has_fp8 or problem.weight_only or problem.format.tensor_cores == "int8"


def sampled(values, is_in_sample):
    """Parameters of a test, which is slow for those that are not in the sample."""
    marks = () if is_in_sample else pytest.mark.slow
    return pytest.param(*values, marks=marks, id="-".join(map(str, values)))


def _scheme_runs(in_sample):
    """Every scheme on every card. The sample has one shape of each, and the shapes take turns.

    Weight-only schemes are slow to execute, and differ little from card to card. So they have only
    that one shape, and the sample has them on one card.
    """
    rows = itertools.product(enumerate(ARCHS), enumerate(SCHEMES), enumerate(SHAPES))
    for (arch_index, arch), (scheme_index, scheme), (shape_index, shape) in rows:
        run = shaped(arch, scheme, shape)
        has_turn = (arch_index + scheme_index) % len(SHAPES) == shape_index
        problem = run.case.problem
        if problem.weight_only:
            is_wanted, is_sampled = has_turn, scheme_index % len(ARCHS) == arch_index
        else:  # Both sm_89 and sm_90 dequantize microscaled weights, so the sample needs only one.
            is_repeat = arch == "sm_89" and problem.format.is_microscaled
            is_wanted, is_sampled = can_run(arch, problem), has_turn and not is_repeat
        if is_wanted and is_sampled == in_sample:
            yield run


def _candidate_runs():
    """Tiles that only one card has."""
    yield Run("sm_80", Case("int8-wide", 135, 864, (512,), options=using("int8")), "128×256×64")
    yield shaped("sm_90", "int8", "many", "half_registers")
    for scheme in ("int8", "weight_only"):
        yield Run(
            "sm_80", Case(f"{scheme}-narrow", 1, 864, (80,), options=using(scheme)), "warps=2"
        )
    for scheme in ("weight_only", "nvfp4"):
        yield Run(
            "sm_90", Case(f"{scheme}-tall", 270, 288, (144,), options=using(scheme)), "256×128×64"
        )


def _case_runs():
    """Each case runs on sm_90, whose code is the most unlike the others', and on one more card."""
    for index, case in enumerate(CASES):
        others = [arch for arch in ARCHS if arch != "sm_90" and can_run(arch, case.problem)]
        yield Run("sm_90", case)
        yield Run(others[index % len(others)], case)


SAMPLE = [
    *_scheme_runs(in_sample=True),
    shaped("sm_80", "weight_only", "decode"),
    shaped("sm_80", "int8_weight_only", "few"),
    looping(),
    looping("lazy_input"),
    shaped("sm_90", "rowwise", "decode", "prefetch"),
    named("sm_120", "decode-gated", "prefetch"),
    named("sm_90", "decode-siblings", "split"),
    named("sm_90", "many-precise"),
    named("sm_90", "experts-many"),
    named("sm_120", "experts-unsorted"),
    named("sm_90", "experts-own-scales"),
    named("sm_89", "experts-odd-gated"),
    named("sm_89", "ada-many"),
    Run("sm_89", Case("one-value", 1, 1, (3,))),
    named("sm_90", "rms-decode"),
    named("sm_80", "e4m3-input-few"),
    named("sm_80", "blockwise-e4m3-input"),
    named("sm_80", "weight-only-siblings"),
    named("sm_80", "weight-only-gated", "dequantized"),
    Run("sm_80", Case("int8_weight_only-f16", 3, 96, (70,), F16, using("int8_weight_only"))),
    *(
        Run(arch, Case(f"{scheme}-{tokens}", tokens, 2080, (70,), dtype, using(scheme)))
        for arch, dtype, tokens in (("sm_80", F16, 2), ("sm_90", BF16, 3))
        for scheme in ("nvfp4_weight_only", "mxfp8_weight_only")
    ),
]
SAMPLE = list({str(run): run for run in SAMPLE}.values())
_OTHERS = [*_scheme_runs(in_sample=False), *_candidate_runs(), *_case_runs()]
REST = [run for run in _OTHERS if run not in SAMPLE]


@functools.cache
def sample_outcome(index):
    """The mismatch of one of the sample's runs, and its launches. Two tests need these."""
    run = SAMPLE[index]
    with executing(run.gpu, seed=index) as bridge:
        return run.mismatch(), bridge.records
