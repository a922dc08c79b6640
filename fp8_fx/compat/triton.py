"""Launching a Triton build without Triton's own launch. tests/stand_in compares the two ways."""

from collections.abc import Sequence

import triton
from triton.compiler import CompiledKernel


def current_stream(device_index: int) -> int:
    return triton.runtime.driver.active.get_current_stream(device_index)


def launch_build(
    build: CompiledKernel, programs: int, device_index: int, arguments: Sequence[object]
) -> None:
    """On the device's current stream. Pointers among `arguments` may be plain addresses."""
    knobs = triton.knobs.runtime
    on_enter, on_exit = knobs.launch_enter_hook, knobs.launch_exit_hook
    # A hook that is not set is None or an empty chain.
    if getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit):
        build[programs, 1, 1](*arguments)
        return
    stream = triton.runtime.driver.active.get_current_stream(device_index)
    function, metadata = build.function, build.packed_metadata
    # The three None stand for the hooks and what they would be told.
    build.run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)
