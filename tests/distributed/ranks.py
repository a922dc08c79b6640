"""Two real processes on gloo, which serve one test after another."""

import datetime
import multiprocessing
import os
import traceback
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def _serve(rank, store, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", patience, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for check, arguments, lowers in iter(pipe.recv, None):
        torch.manual_seed(0)
        torch.compiler.reset()
        skip = mock.patch("fp8_fx.compat.inductor.lower", lambda module, *_: module.forward)
        try:
            with mock.patch.dict({}) if lowers else skip:
                check(mesh, *arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
            raise
        pipe.send(None)


class Ranks:
    def __init__(self, folder):
        self.folder, self.processes, self.starts = folder, [], 0

    def run(self, check, *arguments, lowers=False):
        """Call `check(mesh, *arguments)` on both ranks."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((check, arguments, lowers))
        waiting = list(self.pipes)
        while waiting:
            for pipe in multiprocessing.connection.wait(waiting):
                waiting.remove(pipe)
                if fault := pipe.recv():
                    self.stop()  # The other rank may be stuck in a collective.
                    raise AssertionError(fault)

    def _start(self):
        # A server imports once for both ranks. This process has threads, and so cannot fork.
        context, self.pipes = multiprocessing.get_context("forkserver"), []
        context.set_forkserver_preload(["tests.conftest", "tests.distributed.test_sharding"])
        self.starts += 1
        for rank in range(2):
            ours, theirs = context.Pipe()
            arguments = (rank, self.folder / str(self.starts), theirs)
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def stop(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.join()
