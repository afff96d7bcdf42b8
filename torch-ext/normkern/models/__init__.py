"""Works on whole models, and is the only layer that knows transformers and diffusers.

quantize   `quantize_model`: the order of its steps, and what happens if one fails
choice     the recipe of each module, from the caller's arguments
selection  which layers are quantised, and why the others are not
siblings   the layers that are multiplied as one, such as Q, K and V
tying      lets transformers find a quantised head when it ties weights
checkpoints/  `from_pretrained` and `save_pretrained`
replay/    `cudagraph`
report     what `quantize_model` returns
"""
