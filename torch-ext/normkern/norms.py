"""The norms, under the module name that released programs import them from."""

from .ops.layernorm import add_layernorm, layernorm
from .ops.rmsnorm import add_rmsnorm, gated_rmsnorm, inplace_rms_norm, rmsnorm

__all__ = [
    "add_layernorm",
    "add_rmsnorm",
    "gated_rmsnorm",
    "inplace_rms_norm",
    "layernorm",
    "rmsnorm",
]
