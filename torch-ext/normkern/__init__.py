"""CUDA kernels for the steps between a transformer's matrix products."""

from . import layers
from ._doctor import doctor
from .formats import FP8, MXFP4, MXFP8, NVFP4
from .models.checkpoints.loading import from_pretrained
from .models.quantize import quantize_model
from .models.replay import cudagraph
from .ops.activation import (
    act_and_mul,
    act_and_mul_quant,
    gelu_and_mul,
    silu_and_mul,
    silu_and_mul_quant,
)
from .ops.experts import routed_experts
from .ops.groupnorm import channel_rmsnorm, groupnorm
from .ops.layernorm import add_layernorm, layernorm, layernorm_quant
from .ops.linear import quantized_linear
from .ops.modulation import modulate, scaled_add
from .ops.quantize.operators import quantize
from .ops.rmsnorm import add_rmsnorm, gated_rmsnorm, inplace_rms_norm, rmsnorm, rmsnorm_quant
from .ops.rope import rmsnorm_rope, rope
from .patching import patch, patch_rmsnorm, unpatch
from .quantization.linear import QuantizedLinear
from .quantized import Quantized

__all__ = [
    "FP8",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "Quantized",
    "QuantizedLinear",
    "act_and_mul",
    "act_and_mul_quant",
    "add_layernorm",
    "add_rmsnorm",
    "channel_rmsnorm",
    "cudagraph",
    "doctor",
    "from_pretrained",
    "gated_rmsnorm",
    "gelu_and_mul",
    "groupnorm",
    "inplace_rms_norm",
    "layernorm",
    "layernorm_quant",
    "layers",
    "modulate",
    "patch",
    "patch_rmsnorm",
    "quantize",
    "quantize_model",
    "quantized_linear",
    "rmsnorm",
    "rmsnorm_quant",
    "rmsnorm_rope",
    "rope",
    "routed_experts",
    "scaled_add",
    "silu_and_mul",
    "silu_and_mul_quant",
    "unpatch",
]
