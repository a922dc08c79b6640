"""Train LoRA on several devices: `torchrun --nproc-per-node 2 examples/lora_fsdp.py`.

Each rank holds a part of the base's codes. It uses NCCL if there is a GPU for each process, and
gloo on the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer

import fp8_fx

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh, rank = init_device_mesh(device, (dist.get_world_size(),)), dist.get_rank()

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
base = fp8_fx.from_pretrained(name, dtype=torch.float32)  # Convert first, then shard.
base.gradient_checkpointing_enable()
torch.manual_seed(0)  # Every rank starts with the same adapter.
model = get_peft_model(base, LoraConfig(target_modules=["q_proj", "v_proj"])).train()
for block in base.model.layers:
    fully_shard(block, mesh=mesh)
    block.compile(backend="fp8_fx")
fully_shard(model, mesh=mesh)

texts = ["Eight bits are enough for every weight.", "Each rank holds a part of the codes."]
tokenizer = AutoTokenizer.from_pretrained(name)
tokens = tokenizer(texts[rank % len(texts)], return_tensors="pt").input_ids.to(device)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
for step in range(5):
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.2f}")

if rank == 0:
    print(fp8_fx.report(model))
dist.destroy_process_group()
