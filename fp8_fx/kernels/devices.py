"""What the kernels and the cost model need to know about a GPU and its architecture."""

import functools
import warnings
from dataclasses import dataclass, replace

import torch

from fp8_fx.formats.schemes import SCHEMES


@dataclass(frozen=True, kw_only=True)
class Architecture:
    tensor_cores: tuple[str, ...] = ()  # kinds beyond 16 bits, as `Format.tensor_cores` names them
    # Tensor cores read their operands from shared memory, which TMA fills, not from registers.
    async_mma: bool = False
    dependent_launch: bool = False  # A kernel may begin while the previous one drains.
    short_accumulator: bool = False  # FP8 tensor cores add with fewer bits than fp32.
    fnuz: bool = False  # FP8 tensor cores take e4m3fnuz.
    # Sustained bf16 FLOP/s of one multiprocessor. Only sm_90's is measured; the others are 80% of
    # the vendors' dense peaks.
    flops: float = 1.0e12


_HOPPER = Architecture(
    tensor_cores=("fp8",),
    async_mma=True,
    dependent_launch=True,
    short_accumulator=True,
    flops=5.9e12,
)
_BLACKWELL = replace(
    _HOPPER, tensor_cores=("fp8", "nvfp4", "mx"), short_accumulator=False, flops=12e12
)
# An NVIDIA GPU that is not listed counts as the nearest older one.
ARCHITECTURES = {
    "sm_80": Architecture(flops=2.3e12),
    "sm_86": Architecture(),
    "sm_89": Architecture(tensor_cores=("fp8",)),
    "sm_90": _HOPPER,
    "sm_100": _BLACKWELL,
    # It has TMA, but Triton 3.6 spills registers around each TMA load there.
    "sm_120": replace(_BLACKWELL, async_mma=False, flops=1.0e12),
    "gfx942": Architecture(tensor_cores=("fp8",), fnuz=True, flops=3.4e12),
    "gfx950": Architecture(tensor_cores=("fp8", "mx"), flops=7.8e12),
}


@dataclass(frozen=True)
class GPU:
    name: str
    arch: str  # such as "sm_90" or "gfx942"
    processors: int
    shared_memory: int  # bytes that one program may use
    bandwidth: float  # bytes a second

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; 0 on AMD."""
        return _capability(self.arch)

    @functools.cached_property
    def family(self) -> str:
        """Its key in the tables of architectures and of tiles."""
        older = [each for each in ARCHITECTURES if 0 < _capability(each) <= self.capability]
        return self.arch if self.arch in ARCHITECTURES else older[-1] if older else "sm_86"

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.family]

    @property
    def has_fp8(self) -> bool:
        return "fp8" in self.architecture.tensor_cores


def _capability(arch: str) -> int:
    return int(arch[3:]) if arch.startswith("sm_") else 0


# Stands in where there is no GPU: for predictions, and for tiles in Triton's interpreter.
H100 = GPU("NVIDIA H100", "sm_90", 132, 232_448, 3.35e12)


@functools.cache
def gpu_of(device: torch.device) -> GPU:
    if device.type != "cuda":
        return H100
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared_memory = found.gcnArchName.split(":")[0], found.shared_memory_per_block
    else:
        arch, shared_memory = f"sm_{found.major}{found.minor}", found.shared_memory_per_block_optin
    # The clock is in kHz, the bus in bits, and memory transfers on both clock edges.
    bandwidth = found.memory_clock_rate * 1e3 * found.memory_bus_width / 8 * 2
    return GPU(found.name, arch, found.multi_processor_count, shared_memory, bandwidth)


def scheme_on(gpu: GPU, scheme: str) -> str:
    """The scheme that `card` runs when asked for `scheme`."""
    if gpu.has_fp8 or SCHEMES[scheme].inputs is None:
        return scheme
    _warn_once(gpu)
    return SCHEMES[scheme].weight_only


@functools.cache
def _warn_once(gpu: GPU) -> None:
    warnings.warn(
        f"fp8_fx: {gpu.name} ({gpu.arch}) has no FP8 tensor cores, so layers run as "
        "'weight_only': quantized weights and unquantized activations.",
        stacklevel=2,
    )
