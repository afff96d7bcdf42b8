"""The dtypes under test, random tensors, and the tensors among a call's arguments."""

from __future__ import annotations

import math

import torch

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
DTYPES = {"fp16": FP16, "bf16": BF16, "fp32": FP32}


def randn(shape, dtype, device, mean=0.0, spread=1.0):
    if math.prod(shape) > 2**24:
        return torch.empty(shape, dtype=dtype, device=device).normal_(mean, spread)
    # Drawn on the CPU, so that every device is tested on the same values.
    return torch.empty(shape).normal_(mean, spread).to(dtype).to(device, non_blocking=True)


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def floats_of(arguments):
    """The tensors that can have a gradient, which an index cannot."""
    return {name: t for name, t in tensors_of(arguments).items() if t.is_floating_point()}


def map_tensors(function, arguments):
    return {**arguments, **{name: function(t) for name, t in tensors_of(arguments).items()}}
