"""What the kernels and the cost model need to know about a GPU."""

import functools
import warnings
from dataclasses import dataclass

import torch

from fp8_fx.formats.schemes import SCHEMES


@dataclass(frozen=True)
class GPU:
    name: str
    arch: str  # "sm_90" or "gfx942"
    processors: int
    shared_memory: int  # bytes that one program may use
    bandwidth: float  # bytes a second

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; 0 on AMD."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89 or self.arch in ("gfx942", "gfx950")

    @property
    def has_async_mma(self) -> bool:
        """Tensor cores that read their operands from shared memory, not from registers."""
        return self.capability in range(90, 120)

    @property
    def has_fp4(self) -> bool:
        """Tensor cores that apply an e4m3 scale to each 16 codes."""
        return self.capability >= 100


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
    if gpu.has_fp8 or not SCHEMES[scheme].quantizes_input:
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
