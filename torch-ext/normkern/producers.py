"""The quantising ops, under the module name that released programs import them from."""

from .formats import FP8, Buffer, Format
from .ops.activation import act_and_mul_quant, silu_and_mul_quant
from .ops.layernorm import layernorm_quant
from .ops.quantize.operators import quantize
from .ops.rmsnorm import rmsnorm_quant
from .quantized import Quantized

__all__ = [
    "FP8",
    "Buffer",
    "Format",
    "Quantized",
    "act_and_mul_quant",
    "layernorm_quant",
    "quantize",
    "rmsnorm_quant",
    "silu_and_mul_quant",
]
