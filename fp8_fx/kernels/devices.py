"""What the kernels and the cost model need to know about a GPU and its architecture."""

import functools
from dataclasses import dataclass, replace

import torch

from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.warning import warn


@dataclass(frozen=True, kw_only=True)
class Architecture:
    # Kinds beyond 16 bits, as `Format.tensor_cores` names them.
    tensor_cores: tuple[str, ...] = ("int8",)
    # Tensor cores read their operands from shared memory, which TMA fills, not from registers.
    async_mma: bool = False
    dependent_launch: bool = False  # A kernel may begin while the previous one drains.
    short_accumulator: bool = False  # FP8 tensor cores add with fewer bits than fp32.
    # Its plain FP8 instruction runs at half the rate of the block-scaled one.
    prefers_scaled_mma: bool = False
    tensor_memory: bool = False  # Block scales can bypass registers, if they are swizzled.
    has_triton_mma: bool = True  # Otherwise Triton multiplies without tensor cores.
    fnuz: bool = False  # FP8 tensor cores take e4m3fnuz.
    # Sustained bf16 FLOP/s of one multiprocessor. Only sm_90's is measured; the others are 80% of
    # the vendors' dense peaks.
    flops: float = 1.0e12


_HOPPER = Architecture(
    tensor_cores=("int8", "fp8"),
    async_mma=True,
    dependent_launch=True,
    short_accumulator=True,
    flops=5.9e12,
)
_BLOCK_SCALED = ("nvfp4", "mx")
_ALL_KINDS = ("int8", "fp8", *_BLOCK_SCALED)
# An NVIDIA GPU that is not listed counts as the nearest older one.
ARCHITECTURES = {
    "sm_75": Architecture(has_triton_mma=False),
    "sm_80": Architecture(flops=2.3e12),
    "sm_86": Architecture(),
    "sm_89": Architecture(
        tensor_cores=("int8", "fp8"),
        short_accumulator=True,
    ),
    "sm_90": _HOPPER,
    "sm_100": replace(
        _HOPPER, tensor_cores=_ALL_KINDS, short_accumulator=False, tensor_memory=True, flops=12e12
    ),
    # It has TMA, but Triton 3.6 spills registers around each TMA load there.
    "sm_120": Architecture(tensor_cores=_ALL_KINDS, dependent_launch=True, prefers_scaled_mma=True),
    "gfx942": Architecture(
        tensor_cores=("int8", "fp8"),
        fnuz=True,
        flops=3.4e12,
    ),
    "gfx950": Architecture(tensor_cores=("int8", "fp8", "mx"), flops=7.8e12),
}


@dataclass(frozen=True)
class GPU:
    name: str
    arch: str  # such as "sm_90" or "gfx942"
    processors: int
    shared_memory: int  # bytes that one program may use
    bandwidth: float | None  # bytes a second, if the driver tells
    microscaling: bool = True  # False pretends that its tensor cores take no block scales.

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; 0 on AMD."""
        return _capability(self.arch)

    @functools.cached_property
    def family(self) -> str:
        """Its key in the tables of architectures and of tiles."""
        if self.arch in ARCHITECTURES:
            return self.arch
        if not self.capability:
            return "sm_86"  # An unknown AMD card gets a row that has no FP8.
        older = [arch for arch in ARCHITECTURES if 0 < _capability(arch) <= self.capability]
        return older[-1] if older else "sm_75"

    @functools.cached_property
    def architecture(self) -> Architecture:
        architecture = ARCHITECTURES[self.family]
        if self.microscaling:
            return architecture
        unscaled = [kind for kind in architecture.tensor_cores if kind not in _BLOCK_SCALED]
        return replace(architecture, tensor_cores=tuple(unscaled))

    @property
    def has_fp8(self) -> bool:
        return "fp8" in self.architecture.tensor_cores

    def gains_from(self, setting: Setting) -> bool:
        """Without Triton's products, only cuBLAS's integer one is faster than 16 bits."""
        kind = setting.input_format and setting.input_format.tensor_cores
        return self.architecture.has_triton_mma or kind in self.architecture.tensor_cores


def _capability(arch: str) -> int:
    return int(arch[3:]) if arch.startswith("sm_") else 0


# Stands in where there is no GPU: for predictions, and for tiles in Triton's interpreter.
H100 = GPU("NVIDIA H100", "sm_90", 132, 232_448, 3.35e12)


@functools.cache
def gpu_of(device: torch.device) -> GPU:
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared_memory = (
            properties.gcnArchName.split(":")[0],
            properties.shared_memory_per_block,
        )
    else:
        arch, shared_memory = (
            f"sm_{properties.major}{properties.minor}",
            properties.shared_memory_per_block_optin,
        )
    # The clock is in kHz, the bus in bits, and memory transfers on both clock edges.
    bandwidth = properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8 * 2
    return GPU(
        properties.name, arch, properties.multi_processor_count, shared_memory, bandwidth or None
    )


def scheme_on(gpu: GPU, scheme: str) -> str:
    """The scheme that `gpu` runs when asked for `scheme`."""
    inputs = SCHEMES[scheme].inputs
    if gpu.has_fp8 or inputs is None or inputs.tensor_cores in gpu.architecture.tensor_cores:
        return scheme
    _warn_once(gpu)
    return SCHEMES[scheme].weight_only


@functools.cache
def _warn_once(gpu: GPU) -> None:
    warn(
        f"fp8_fx: {gpu.name} ({gpu.arch}) has no FP8 tensor cores, so layers run as "
        "'weight_only': quantized weights and unquantized activations. "
        "For faster prefill on this card, use the scheme 'int8'."
    )
