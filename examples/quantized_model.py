"""Runs a chat model in FP8. Pass a model's name or folder to use another."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import normkern as nk

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)

# Weight-only suits `generate`, and works on every GPU. docs/quantization.md has the other formats.
print(nk.quantize_model(model, nk.FP8(), weight_only=True))

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt.to(device), max_new_tokens=8, do_sample=False)[0]))
