"""Launch real builds without a GPU: Triton's Python runs, and its driver only takes notes."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from triton.backends.nvidia import driver

from benchmarks.machine_code import compiling_for
from fp8_fx.kernels import counters, launch
from fp8_fx.kernels.devices import H100


@contextlib.contextmanager
def stand_in_driver(take_note: Callable[..., Any]) -> Iterator[None]:
    """`take_note` gets what Triton would pass to its C launcher."""

    def descriptor(*arguments: Any) -> tuple[Any, ...]:
        return arguments

    utilities = SimpleNamespace(
        launch=take_note,
        fill_tma_descriptor=descriptor,
        fill_tma_descriptor_tiled=descriptor,
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": H100.shared_memory},
        build_signature_metadata=lambda signature: b"",
    )
    # What `counters_for` does on a GPU once a stream has its counters.
    by_stream = {(torch.device("cpu"), 0): torch.zeros(counters.SIZE, dtype=torch.int32)}
    with (
        compiling_for(
            H100,
            utils=utilities,
            launcher_cls=driver.CudaLauncher,
            allocate_default_profile_scratch=None,
        ),
        mock.patch.object(driver, "compile_module_from_src", lambda **_: utilities, create=True),
        mock.patch.object(driver, "library_dirs", list),
        mock.patch.multiple(
            driver,
            create=True,
            PyKernelArg=SimpleNamespace,
            ARG_CONSTEXPR=0,
            ARG_KERNEL=1,
            ARG_TUPLE=2,
        ),
        mock.patch.object(launch, "counters_for", lambda device: by_stream[device, 0]),
    ):
        yield
