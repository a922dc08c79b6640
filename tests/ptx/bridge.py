"""Sends our launches to the executor: Triton builds them for a real card, and CPU tensors go in."""

import contextlib
import functools
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton

from benchmarks.machine_code import compiling_for
from fp8_fx.kernels.launch import launcher
from fp8_fx.kernels.triton import counter_layout, norm
from tests.ptx.executor.global_memory import GlobalMemory
from tests.ptx.executor.kernel import Kernel
from tests.ptx.executor.scheduler import Launch
from tests.ptx.executor.tma import TensorMap

_decoded = functools.lru_cache(8)(Kernel)


class Record(NamedTuple):
    ptx: str
    executed: list  # the instructions that some thread ran


class Bridge:
    """It stands where a stream would: launches run one after another, and share their counters."""

    def __init__(self, gpu, seed, resident, edit):
        self.gpu, self.resident, self.edit = gpu, resident, edit
        self.dice = random.Random(seed)
        self.counters = torch.zeros(counter_layout.SIZE, dtype=torch.int32)
        self.records = []

    def launch(self, launcher_object, operands):
        """In place of `Launcher.launch`."""
        sizes, written = launcher_object.allocate(operands)
        programs, arguments = launcher_object.arrange(operands, sizes, written, launcher.as_tensor)
        options = {"grid": (programs,), "warmup": True, **launcher_object.options}
        build = launcher_object.kernel.run(*arguments, **options)
        self.execute(build, programs, arguments, written)
        return written

    def launch_norm(self, compile_norm, *arguments, grid, **options):
        """In place of `fp8_add_rms_norm.run`."""
        build = compile_norm(*arguments, grid=grid, **options | {"warmup": True})
        named = dict(zip(build.src.signature, arguments, strict=True))
        self.execute(build, grid[0], arguments, [named["normed"], named["total"]])

    def execute(self, build, programs, arguments, written):
        assert build.metadata.shared <= self.gpu.shared_memory
        memory = GlobalMemory()
        for index, tensor in enumerate(written):
            if tensor is self.counters:
                memory.add("the counters", _bytes_of(tensor), writable=True)
            elif tensor is not None:
                _bytes_of(tensor).fill(0xFF)  # NaN in every format shows what is left unwritten.
                memory.add(f"written tensor {index}", _bytes_of(tensor), blank=True)
        ptx = self.edit(build.asm["ptx"])
        kernel, parameters = _decoded(ptx), _parameters(build, arguments, memory)
        running = Launch(kernel, parameters, memory, programs, build.metadata.shared)
        running.run(self.dice.getrandbits(32), self.resident)
        executed = [kernel.instructions[position] for position in sorted(running.executed)]
        self.records.append(Record(ptx, executed))


@contextlib.contextmanager
def executing(gpu, seed=0, resident=3, edit=lambda ptx: ptx):
    """Within this, launchers made for `gpu` take CPU tensors. `edit` may plant a bug in the PTX."""
    bridge, driver = Bridge(gpu, seed, resident, edit), triton.runtime.driver
    launch_norm = functools.partial(bridge.launch_norm, norm.fp8_add_rms_norm.run)
    with pytest.MonkeyPatch.context() as patch:
        # This restores the driver. Asking for the active one would look for a GPU.
        patch.setattr(driver, "_active", driver._active)
        patch.setattr(launcher.Launcher, "launch", lambda *arguments: bridge.launch(*arguments))
        patch.setattr("fp8_fx.kernels.launch.fused.counters_for", lambda *_: bridge.counters)
        patch.setattr(norm.fp8_add_rms_norm, "run", launch_norm)
        with compiling_for(gpu):
            yield bridge


def _bytes_of(tensor):
    return tensor.view(-1).view(torch.uint8).numpy()


def _parameters(build, arguments, memory):
    """What Triton's launcher would pass for each parameter of the PTX."""
    layouts = iter(build.metadata.tensordesc_meta or ())

    def address_of(name, tensor):
        data = _bytes_of(tensor)
        return memory.address_of(data) or memory.add(name, data)

    def flatten(name, kind, value):
        if isinstance(kind, tuple):
            for item_kind, item in zip(kind, value, strict=True):
                yield from flatten(name, item_kind, item)
        elif kind.startswith("tensordesc"):
            yield _tensor_map(value, address_of(name, value.base), next(layouts))
            yield from (*value.shape, *value.strides)
        elif kind.startswith("*"):
            yield address_of(name, value)
        elif kind == "fp32":
            yield int(np.float32(value).view(np.uint32))
        elif kind != "constexpr":
            yield int(value)

    parameters = []
    for (name, kind), value in zip(build.src.signature.items(), arguments, strict=True):
        parameters.extend(flatten(name, kind, value))
    return [*parameters, 0, 0]  # Triton adds two scratch pointers, which our kernels do not use.


def _tensor_map(descriptor, address, layout):
    assert not layout["fp4_padded"] and descriptor.strides[1] == 1
    return TensorMap(
        address,
        shape=tuple(descriptor.shape),
        row_stride=descriptor.strides[0],
        itemsize=layout["elem_size"],
        box=tuple(layout["block_size"]),
        swizzle=(0, 32, 64, 128)[layout["swizzle"]],
    )
