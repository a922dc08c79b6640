"""The short way to launch a Triton kernel.

Triton's ordinary launch inspects every argument to find the build, which takes longer than a
kernel for few tokens runs. So a launcher keeps each build, and from then on hands it addresses.
Weights stay where they are and the allocator reuses memory, so it keeps lists of arguments too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8_fx.formats.format import E4M3
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.problem import Operands, Problem

_MOST_LAUNCHES = 4096
# From a tensor, the dtype to read it as and an offset in bytes, to what a kernel gets for it.
Pointer = Callable[..., Any]


class _Address(NamedTuple):
    """All that a TMA descriptor asks of a tensor, so that keeping one holds no memory."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _is_profiled() -> bool:
    """Whether a hook wants to hear of launches. Unset, one is None or an empty chain."""
    enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _is_small(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.untyped_storage().nbytes() < 2**31


def _address(tensor: Tensor, dtype: torch.dtype | None = None, offset: int = 0) -> int:
    return tensor.data_ptr() + offset


def _typed(tensor: Tensor, dtype: torch.dtype | None = None, offset: int = 0) -> Tensor:
    return tensor if dtype is None else (tensor[offset:] if offset else tensor).view(dtype)


def descriptor(base: Any, dtype: torch.dtype, height: int, width: int, *tile: int) -> Any:
    base = _Address(base, dtype) if type(base) is int else base
    return TensorDescriptor(base, [height, width], [width, 1], list(tile))


class Launcher:
    """Launches one Triton kernel with the arguments that a subclass makes."""

    kernel: Any
    config: Any

    def __init__(self, problem: Problem, gpu: GPU, **options: int) -> None:
        self.problem, self.gpu, self.is_amd = problem, gpu, not gpu.capability
        # Triton 3.9 warns unless this is given, because later versions turn it off by default.
        self.options = options | {"enable_fp_fusion": True}
        if self.config.dependent_launch:
            self.options["launch_pdl"] = True
        crowded = self.config.rotation > 1 or problem.format.block_size
        if crowded and gpu.capability:
            self.options["maxnreg"] = 255  # Left to itself, the assembler spills to gain occupancy.
        self.builds: dict[Any, Any] = {}  # by the alignment of each pointer
        self.launches: dict[Any, Any] = {}  # by sizes and addresses
        # Triton refuses e4m3 pointers on GPUs whose FP8 is another format or absent.
        refused = E4M3.dtype if gpu.architecture.fnuz or not gpu.has_fp8 else None
        elements = (problem.format.code, problem.format.block_scale or E4M3)
        self.code, self.block_scale = (
            torch.uint8 if x.dtype == refused else x.dtype for x in elements
        )

    def allocate(self, operands: Operands) -> tuple[Any, Sequence[Any]]:
        """All sizes that the problem leaves open, and the tensors that a launch writes."""
        raise NotImplementedError

    def arguments(self, operands: Operands, made: Any, pointer: Pointer) -> tuple[int, list[Any]]:
        """The number of programs, and the kernel's arguments."""
        raise NotImplementedError

    def launch(self, operands: Operands) -> Sequence[Any]:
        made = sizes, written = self.allocate(operands)
        x, codes, scales, biases, x_scale, residual, block_scales, *rest = operands
        block_scales = block_scales or ()  # The op passes None for an empty list.
        tensors = (x, *codes, *scales, *biases, x_scale, residual, *block_scales, *rest, *written)
        addresses = tuple([0 if each is None else each.data_ptr() for each in tensors])
        # On AMD, a build also depends on which storages are under 2 GiB.
        small = tuple(map(_is_small, tensors)) if self.is_amd else ()
        norm_shape = None if operands.norm_weight is None else operands.norm_weight.shape
        key = sizes, norm_shape, addresses, small
        known = self.launches.get(key)
        if known is None:
            # The problem fixes all else that Triton makes a build depend on.
            kind = operands.owners is None, tuple(each % 16 for each in addresses), small
            if self.builds.get(kind) is None:
                programs, arguments = self.arguments(operands, made, _typed)
                options = {"grid": (programs,), "warmup": False, **self.options}
                self.builds[kind] = self.kernel.run(*arguments, **options)
                return written
            if len(self.launches) >= _MOST_LAUNCHES:
                self.launches.clear()
            known = self.builds[kind], *self.arguments(operands, made, _address)
            self.launches[key] = known
        build, programs, arguments = known
        if _is_profiled():
            build[programs, 1, 1](*arguments)
        else:  # The three None stand for the hooks and what they would be told.
            stream = triton.runtime.driver.active.get_current_stream(x.get_device())
            function, metadata = build.function, build.packed_metadata
            build.run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)
        return written

    def build(self, operands: Operands) -> list[Any]:
        """Compile without launching. `operands` may be on the meta device."""
        programs, arguments = self.arguments(operands, self.allocate(operands), _typed)
        return [self.kernel.run(*arguments, grid=(programs,), warmup=True, **self.options)]

    def norm_arguments(self, operands: Operands, M: int, pointer: Pointer) -> Sequence[Any]:
        norm, weight, bias = self.problem.norm, operands.norm_weight, operands.norm_bias
        if norm is None:
            return None, None, None
        return (
            None if weight is None else pointer(weight),
            None if bias is None else pointer(bias),
            M // weight.shape[0] if norm.batched and weight is not None else None,
        )
