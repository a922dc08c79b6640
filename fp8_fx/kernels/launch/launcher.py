"""The short way to launch a Triton kernel.

Triton's ordinary launch inspects every argument to find the build, which takes longer than a
kernel for few tokens runs. So a launcher keeps each build, and from then on hands it addresses.
Weights stay where they are and the allocator reuses memory, so it keeps lists of arguments too.
"""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from fp8_fx.compat.triton import launch_build
from fp8_fx.formats.format import E4M3, Element
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.config import QuantizerConfig
from fp8_fx.kernels.problem import Operands, Problem

TRITON_VERSION = triton.__version__
# Triton reports a failed compiler pass or module load as a RuntimeError.
BUILD_ERRORS = (triton.TritonError, RuntimeError)
_MOST_LAUNCHES = 4096

# Triton's ordinary launch takes a tensor, and a build that is kept takes an address.
Pointer = Tensor | int
# What a launch's arguments depend on beyond the problem and the addresses, such as M.
Sizes = TypeVar("Sizes", bound=Hashable)
# The tensors that a launch writes. None stands for one that this problem does not need.
Written = Sequence[Tensor | None]


class PointerTo(Protocol):
    def __call__(
        self, tensor: Tensor | None, dtype: torch.dtype | None = None, offset: int = 0
    ) -> Pointer | None:
        """What a kernel gets for `tensor`, read as `dtype` from `offset` bytes on."""


def as_address(
    tensor: Tensor | None, dtype: torch.dtype | None = None, offset: int = 0
) -> int | None:
    return None if tensor is None else tensor.data_ptr() + offset


def as_tensor(
    tensor: Tensor | None, dtype: torch.dtype | None = None, offset: int = 0
) -> Tensor | None:
    if tensor is None or dtype is None:
        return tensor
    return (tensor[offset:] if offset else tensor).view(dtype)


class Launch(NamedTuple):
    programs: int
    arguments: tuple[object, ...]  # a named tuple with the kernel's own parameters


class Launcher(Generic[Sizes]):
    """Launches one Triton kernel. A subclass allocates its outputs, and lists its arguments."""

    kernel: triton.JITFunction

    def __init__(self, problem: Problem, gpu: GPU, config: QuantizerConfig, **options: int) -> None:
        self.problem, self.gpu = problem, gpu
        self.is_amd = not gpu.capability
        # Triton 3.9 warns unless this is given, because later versions turn it off by default.
        self.options = options | {"enable_fp_fusion": True}
        if config.dependent_launch:
            self.options["launch_pdl"] = True
        needs_many_registers = config.rotation > 1 or problem.format.block_size
        if needs_many_registers and not self.is_amd:
            self.options["maxnreg"] = 255  # Left to itself, the assembler spills to gain occupancy.
        self.builds: dict[Hashable, CompiledKernel] = {}  # by the alignment of each pointer
        self.launches: dict[Hashable, tuple[CompiledKernel, Launch]] = {}  # by sizes and addresses
        self.code_dtype = _pointer_dtype(problem.format.code, gpu)
        self.block_scale_dtype = _pointer_dtype(problem.format.block_scale or E4M3, gpu)

    def allocate(self, operands: Operands) -> tuple[Sizes, Written]:
        raise NotImplementedError

    def arrange(
        self, operands: Operands, sizes: Sizes, written: Written, pointer: PointerTo
    ) -> Launch:
        raise NotImplementedError

    def launch(self, operands: Operands) -> Written:
        sizes, written = self.allocate(operands)
        x, codes, scales, biases, x_scale, residual, block_scales, *rest = operands
        block_scales = block_scales or ()  # The op passes None for an empty list.
        tensors = (x, *codes, *scales, *biases, x_scale, residual, *block_scales, *rest, *written)
        addresses = tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        # On AMD, a build also depends on which storages are under 2 GiB.
        are_small = tuple(map(_is_small, tensors)) if self.is_amd else ()
        norm_shape = None if operands.norm_weight is None else operands.norm_weight.shape
        launch_key = sizes, norm_shape, addresses, are_small
        known = self.launches.get(launch_key)
        if known is None:
            # The problem fixes all else that Triton makes a build depend on.
            alignments = tuple([address % 16 for address in addresses])
            build_key = operands.owners is None, alignments, are_small
            build = self.builds.get(build_key)
            if build is None:
                self.builds[build_key] = self._through_triton(operands, sizes, written, False)
                return written
            if len(self.launches) >= _MOST_LAUNCHES:
                self.launches.clear()
            known = build, self.arrange(operands, sizes, written, as_address)
            self.launches[launch_key] = known
        build, (programs, arguments) = known
        launch_build(build, programs, x.get_device(), arguments)
        return written

    def build(self, operands: Operands) -> list[CompiledKernel]:
        """Compile without launching. `operands` may be on the meta device."""
        sizes, written = self.allocate(operands)
        return [self._through_triton(operands, sizes, written, only_compile=True)]

    def _through_triton(
        self, operands: Operands, sizes: Sizes, written: Written, only_compile: bool
    ) -> CompiledKernel:
        programs, arguments = self.arrange(operands, sizes, written, as_tensor)
        return self.kernel.run(*arguments, grid=(programs,), warmup=only_compile, **self.options)

    def tokens_per_sample(self, operands: Operands, M: int) -> int | None:
        """For a norm whose weight has a row for each sample of the batch."""
        norm, weight = self.problem.norm, operands.norm_weight
        if norm is None or not norm.batched or weight is None:
            return None
        return M // weight.shape[0]


def _pointer_dtype(element: Element, gpu: GPU) -> torch.dtype:
    """Triton refuses FP8 pointers on GPUs whose FP8 is another format or absent."""
    refuses_fp8 = gpu.architecture.fnuz or not gpu.has_fp8
    return torch.uint8 if element.is_float8 and refuses_fp8 else element.dtype


def _is_small(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.untyped_storage().nbytes() < 2**31
