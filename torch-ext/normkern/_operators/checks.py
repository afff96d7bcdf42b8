"""Argument checks.

Eager CUDA calls cannot afford most of these in Python, so torch-ext/binding/ repeats them.
"""

from __future__ import annotations

from typing import Optional

import torch
from torch import Tensor

from .._effects import needs_gradient
from .overlap import check_writes

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_WIDTH = 2**24

Named = dict[str, Optional[Tensor]]


def required(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")


def has_dtype(name: str, tensor: Tensor, *allowed: torch.dtype) -> None:
    if tensor.dtype not in allowed:
        choices = " or ".join(dict.fromkeys(str(dtype) for dtype in allowed))
        raise ValueError(f"{name} must have dtype {choices}, not {tensor.dtype}")


def has_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def has_device(name: str, tensor: Tensor | None, device: torch.device) -> None:
    if tensor is not None and tensor.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, not {tensor.device}")


def has_rows(shape: tuple[int, ...]) -> None:
    if len(shape) == 0 or not 1 <= shape[-1] <= MAX_WIDTH:
        raise ValueError(f"input must have a width from 1 to {MAX_WIDTH}, not shape {list(shape)}")


def rows(input: Tensor) -> None:
    has_dtype("input", input, *FLOATS)
    has_rows(input.shape)


def like(name: str, tensor: Tensor | None, input: Tensor, *dtypes: torch.dtype) -> None:
    """A tensor with the shape and device of `input`."""
    if tensor is not None:
        has_device(name, tensor, input.device)
        has_dtype(name, tensor, *dtypes)
        has_shape(name, tensor, input.shape)


def parameter_dtypes(input: Tensor) -> tuple[torch.dtype, ...]:
    return FLOATS if input.dtype == torch.float32 else (input.dtype, torch.float32)


def parameter(name: str, tensor: Tensor | None, input: Tensor) -> None:
    """A tensor that broadcasts over the leading dimensions of `input`."""
    if tensor is None:
        return
    has_device(name, tensor, input.device)
    has_dtype(name, tensor, *parameter_dtypes(input))
    sizes = zip(reversed(tensor.shape), reversed(input.shape))
    if not (
        1 <= tensor.dim() <= input.dim()
        and tensor.shape[-1] == input.shape[-1]
        and all(size == full or size == 1 for size, full in sizes)
    ):
        raise ValueError(
            f"{name} must have the input's width and broadcast to its shape {list(input.shape)}, "
            f"not shape {list(tensor.shape)}"
        )


def result_dtype(input: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        return input.dtype
    if out_dtype not in FLOATS:
        raise ValueError(f"out_dtype must be float16, bfloat16 or float32, not {out_dtype}")
    return out_dtype


def gated_shape(input: Tensor, up: Tensor | None) -> tuple[int, ...]:
    """The shape of a gated activation's result."""
    if up is not None or input.dim() == 0:
        return tuple(input.shape)
    if input.shape[-1] % 2 != 0:
        raise ValueError(f"input must have an even width without up, not {input.shape[-1]}")
    return (*input.shape[:-1], input.shape[-1] // 2)


def gate_and_up(input: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    has_dtype("input", input, *FLOATS)
    shape = gated_shape(input, up)
    has_rows(shape)
    if up is None:
        return input[..., : shape[-1]], input[..., shape[-1] :]
    like("up", up, input, input.dtype)
    return input, up


def before_copy(outputs: Named, input: Tensor, others: Named, rowwise: Named | None = None) -> None:
    """What an operator would check of outputs that are filled by `copy_` instead."""
    for name, output in outputs.items():
        if output is not None:
            like(name, output, input, output.dtype)
    # Neither a trace nor a meta tensor has addresses to compare.
    if not torch.compiler.is_compiling() and not input.is_meta:
        check_writes(outputs, {"input": input, **(rowwise or {})}, others)
        for name, output in outputs.items():
            _not_a_leaf(name, output)


def _not_a_leaf(name: str, tensor: Tensor | None) -> None:
    """`copy_` would refuse it too, but only after an earlier output had been written."""
    if tensor is not None and needs_gradient(tensor):
        base = tensor if tensor._base is None else tensor._base
        if base.is_leaf:
            raise RuntimeError(f"{name} is a leaf that requires a gradient, and cannot be written")
