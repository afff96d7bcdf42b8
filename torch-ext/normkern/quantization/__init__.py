"""A Linear layer that runs in FP8 or NVFP4. Stored pickles name `linear`, `recipes` and `products`.

linear     `QuantizedLinear`
recipes    what differs between the formats
products   the calls of PyTorch's scaled matrix product
trial      tries a product on the user's GPU before it is trusted
state      a layer's entries in a state dict
sharing    lets the layers that read one tensor share its codes
decoded    what a model gets when it reads a layer's `weight`
"""
