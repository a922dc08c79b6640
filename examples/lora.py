"""Train a LoRA adapter on an FP8 base. Gradients pass straight through the quantization."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_fx

name, device = "distilbert/distilgpt2", "cuda" if torch.cuda.is_available() else "cpu"
base = fp8_fx.quantize_(AutoModelForCausalLM.from_pretrained(name)).to(device)
model = get_peft_model(base, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
fast = torch.compile(model, backend="fp8_fx")

text = "Eight bits are enough for every weight but the last."
tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
for step in range(5):
    loss = fast(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.2f}")
print(fp8_fx.report(fast))
