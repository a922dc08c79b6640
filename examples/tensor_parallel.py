"""Tensor parallelism: `torchrun --nproc-per-node 2 examples/tensor_parallel.py`.

It uses NCCL if there is a GPU for each process, and gloo on the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8_fx


class Block(nn.Module):
    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down, self.norm = nn.Linear(4 * width, width), nn.RMSNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.down(F.silu(self.gate(x)) * self.up(x)))


device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)  # Every rank builds the same model and input.
model, x = Block().to(device), torch.randn(16, 512).to(device)
with torch.no_grad():
    exact = model(x)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    fp8_fx.quantize_(parallelize_module(model, mesh, plan))  # Shard first, then convert.
    fast = torch.compile(model, backend="fp8_fx")
    error = (fast(x) - exact).norm() / exact.norm()

if dist.get_rank() == 0:
    print(fp8_fx.report(fast))
    print(f"Relative error against the unsharded fp32 model: {error:.4f}")
dist.destroy_process_group()
