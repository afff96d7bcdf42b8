"""CUDA kernels for the steps between a transformer's matrix products."""

from . import layers
from ._doctor import doctor
from .activations import gelu_and_mul, silu_and_mul
from .formats import FP8, MXFP4, MXFP8, NVFP4
from .norms import add_layernorm, add_rmsnorm, gated_rmsnorm, inplace_rms_norm, layernorm, rmsnorm
from .patching import patch, patch_rmsnorm, unpatch
from .producers import (
    act_and_mul_quant,
    layernorm_quant,
    quantize,
    rmsnorm_quant,
    silu_and_mul_quant,
)
from .quantized import Quantized

__all__ = [
    "FP8",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "Quantized",
    "act_and_mul_quant",
    "add_layernorm",
    "add_rmsnorm",
    "doctor",
    "gated_rmsnorm",
    "gelu_and_mul",
    "inplace_rms_norm",
    "layernorm",
    "layernorm_quant",
    "layers",
    "patch",
    "patch_rmsnorm",
    "quantize",
    "rmsnorm",
    "rmsnorm_quant",
    "silu_and_mul",
    "silu_and_mul_quant",
    "unpatch",
]
