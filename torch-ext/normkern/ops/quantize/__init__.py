"""Quantisation, and what the producers share: the ops that write FP8 or FP4 in one launch.

Each producer equals `quantize` of its unquantised op, bit for bit. None is differentiable. `out` is
a `Quantized` whose tensors are filled in place of new ones.
"""
