"""Chat with a language model whose weights take half the memory."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_fx

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

fp8_fx.quantize_(model, {"model.layers.0": None})  # Convert first, so the GPU holds only codes.
model.to(device)
if device == "cuda":  # On a CPU, compiling would take longer than this short answer.
    fp8_fx.compile_generate(model, max_cache_len=256)

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**prompt.to(device), max_new_tokens=20)
print(tokenizer.decode(output[0]))
print(fp8_fx.report(model))
