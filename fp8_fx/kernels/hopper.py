"""Instructions of sm_90 and newer that the interpreter cannot run."""

import triton
import triton.language as tl


@triton.jit
def follow_previous_kernel() -> None:
    """Wait for the previous kernel's writes, and let the next kernel begin its launch."""
    tl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0",
        "=r", [], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def fence_before_tma() -> None:
    """TMA reads through its own proxy, which an acquire alone does not order after stores."""
    tl.inline_asm_elementwise(
        "fence.proxy.async.global; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1
    )
