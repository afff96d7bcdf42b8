"""Chats with a model in NVFP4, a line at a time. Pass a model's name or folder to use another."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import normkern as nk

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = nk.from_pretrained(AutoModelForCausalLM, name, nk.NVFP4())
report = nk.cudagraph(model)

streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
chat = []
print("Type a message, or Ctrl-D to stop.")
for line in sys.stdin:
    chat.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to(model.device), max_new_tokens=1024, streamer=streamer)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": answer})
print(report)
