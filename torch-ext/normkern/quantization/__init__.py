"""Runs a model's Linear layers in FP8 or NVFP4.

model      `quantize_model`: the order of its steps, and what happens if one fails
selection  which layers are quantised, and why the others are not
linear     `QuantizedLinear`
recipes    what differs between the formats
products   the calls of PyTorch's scaled matrix product
trial      tries a product on the user's GPU before it is trusted
state      a layer's entries in a state dict
sharing    lets the layers that read one tensor share its codes
decoded    what a model gets when it reads a layer's `weight`
report     what `quantize_model` returns

This file imports nothing, because `model` needs the patcher and the patcher may import `linear`.
"""
