"""Turns a few lines of PTX into a kernel, and runs it."""

import numpy as np

from tests.ptx.executor.global_memory import GlobalMemory
from tests.ptx.executor.kernel import Kernel
from tests.ptx.executor.scheduler import Launch
from tests.ptx.executor.tma import TensorMap

_KERNEL = """
.extern .shared .align 16 .b8 smem[];
.visible .entry snippet({parameters})
.reqntid {threads}
{{
    .reg .pred %p<8>, %first;
    .reg .b16 %h<8>;
    .reg .b32 %r<32>, %tid, %mine;
    .reg .b64 %d<8>;
    mov.u32 %tid, %tid.x;
    setp.eq.u32 %first, %tid, 0;
    shl.b32 %mine, %tid, 2;
    {prologue}
    {body}
    ret;
}}
"""
_ARRAY = """
    .reg .b64 %{name}, %my_{name};
    ld.param.b64 %{name}, [{name}];
    mad.wide.u32 %my_{name}, %tid, {row_bytes}, %{name};
"""


def kernel_of(body, threads=32, parameters=(), prologue=""):
    listed = ", ".join(f".param .u64 {name}" for name in parameters)
    return Kernel(_KERNEL.format(parameters=listed, threads=threads, prologue=prologue, body=body))


def run(body, arrays=None, threads=32, programs=1, blank=(), box=None, swizzle=0, **schedule):
    """Run `body`, in which these registers are ready:

    - `%tid`, the thread's number, `%first`, whether that is 0, and `%mine`, which is 4 × `%tid`;
    - for an array called x, its address `%x`, and `%my_x`, which is that of `x[%tid]`.

    With a `box`, the parameter `descriptor` describes the array called matrix to TMA.
    """
    arrays, memory = arrays or {}, GlobalMemory()
    arguments = {
        name: memory.add(name, array, writable=True, blank=name in blank)
        for name, array in arrays.items()
    }
    if box:
        matrix = arrays["matrix"]
        layout = matrix.shape, matrix.shape[1], matrix.itemsize, box, swizzle
        arguments["descriptor"] = TensorMap(arguments["matrix"], *layout)
    prologue = "".join(_ARRAY.format(name=x, row_bytes=arrays[x].strides[0]) for x in arrays)
    kernel = kernel_of(body, threads, arguments, prologue)
    Launch(kernel, list(arguments.values()), memory, programs, shared_bytes=16384).run(**schedule)


def result_of(body, arrays=None, threads=32, **options):
    """What `body` leaves in each thread's %r0."""
    out = np.zeros(threads, np.uint32)
    run(f"{body} st.global.b32 [%my_out], %r0;", {"out": out, **(arrays or {})}, threads, **options)
    return out


def loads(name, first, count):
    """Loads of this thread's row of an array of words, into registers from %r`first` on."""
    return "".join(f"ld.global.b32 %r{first + at}, [%my_{name}+{4 * at}];" for at in range(count))


def stores(name, first, count):
    return "".join(f"st.global.b32 [%my_{name}+{4 * at}], %r{first + at};" for at in range(count))
