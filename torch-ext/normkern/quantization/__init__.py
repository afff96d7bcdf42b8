"""Layers with weights of 8 or 4 bits. Pickles name `linear`, `experts`, `recipes` and `products`.

linear     `QuantizedLinear`
holder     how that layer holds its weight, and shows it to models and loaders
joined     several such layers in one launch
experts    `QuantizedExperts`
recipes    what differs between the formats
weight     a layer's codes and scales
stacks     those of stacked experts
moving     moves them, and keeps them from being cast
search     an NVFP4 weight's global scale, and its encoding
overflow   makes an infinity show in a result
products   the calls of PyTorch's scaled matrix product
trial      tries a product on the user's GPU before it is trusted
gradient   the backward pass of a layer that quantises its input
sharing    lets the layers that read one tensor share its codes
decoded    what a model gets when it reads a layer's `weight`
exported   the same under `torch.export`
state      a layer's entries in a state dict
loaders    serves the loaders that do not tell a layer enough
"""
