"""The gated activations, under the module name that released programs import them from."""

from .ops.activation import gelu_and_mul, silu_and_mul

__all__ = ["gelu_and_mul", "silu_and_mul"]
