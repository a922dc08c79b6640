"""Compile a diffusion transformer's repeated blocks one by one, under one recipe."""

import torch
from diffusers import DiTTransformer2DModel

import fp8_fx

device = "cuda" if torch.cuda.is_available() else "cpu"
# A random model keeps this quick. A pipeline's `transformer` works the same way.
model = DiTTransformer2DModel(
    num_layers=4, num_attention_heads=4, attention_head_dim=32, sample_size=8
)
model.eval().to(device)

fp8_fx.configure(model, {"*.norm1": None, "transformer_blocks.0": None})
for block in model.transformer_blocks:
    block.compile(backend="fp8_fx")

latents, label = torch.randn(1, 4, 8, 8, device=device), torch.tensor([7], device=device)
with torch.no_grad():
    for timestep in torch.tensor([[900], [600], [300]], device=device):
        latents = latents - 0.1 * model(latents, timestep, label).sample
print(fp8_fx.report(model))
