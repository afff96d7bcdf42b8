"""Argument checks.

Eager CUDA calls cannot afford most of these in Python, so torch-ext/binding/ repeats them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from .overlap import Named, check_writes
from .private import OpOverload, base_of, schema_of

Choice = TypeVar("Choice")

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_WIDTH = 2**24
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def choose(name: str, value: Any, choices: Mapping[Any, Choice]) -> Choice:
    """What `choices` has for `value`, which the caller passed as the argument `name`."""
    try:
        return choices[value]
    except (KeyError, TypeError):
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}") from None


def argument_types(operator: OpOverload, args: Sequence[Any]) -> None:
    """Each argument is of the kind that the operator's schema gives under its name."""
    if torch.compiler.is_dynamo_compiling():  # It cannot read a schema.
        return
    for argument, value in zip(schema_of(operator).arguments, args):
        name, kind = argument.name, str(argument.type)
        if kind == "Tensor":
            required(name, value)
        elif kind == "Optional[Tensor]":
            optional(name, value)
        elif kind == "float":
            number(name, value)


def required(name: str, tensor: object, takes: str = "a tensor") -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be {takes}, not {type(tensor).__name__}") from None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else tensor.dtype if tensor.is_quantized else None
        raise ValueError(f"{name} must be a dense tensor, not {kind or tensor.layout}") from None


def optional(name: str, tensor: object) -> None:
    if tensor is not None:
        required(name, tensor, "a tensor or None")


def number(name: str, value: object) -> None:
    if not isinstance(value, (Real, torch.SymFloat, torch.SymInt)):
        raise ValueError(f"{name} must be a number, not {type(value).__name__}") from None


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


def broadcasts_over_rows(tensor: Tensor, input: Tensor) -> bool:
    """Whether `tensor` has a row for each row of `input`, once it is broadcast."""
    sizes = zip(reversed(tensor.shape[:-1]), reversed(input.shape[:-1]))
    return 1 <= tensor.dim() <= input.dim() and all(n == full or n == 1 for n, full in sizes)


def parameter(name: str, tensor: Tensor | None, input: Tensor) -> None:
    """A tensor that broadcasts over the leading dimensions of `input`."""
    if tensor is None:
        return
    has_device(name, tensor, input.device)
    has_dtype(name, tensor, *parameter_dtypes(input))
    if not (broadcasts_over_rows(tensor, input) and tensor.shape[-1] == input.shape[-1]):
        raise ValueError(
            f"{name} must have the input's width and broadcast to its shape {list(input.shape)}, "
            f"not shape {list(tensor.shape)}"
        )


def before_copy(outputs: Named, replaceable: Named, others: Named) -> None:
    """`check_writes`, for outputs that `copy_` is to fill in place of a kernel."""
    for name, output in outputs.items():
        # `copy_` would refuse a leaf too, but only after an earlier output had been written.
        if output is None or not output.requires_grad:
            continue
        if torch.is_grad_enabled() and base_of(output).is_leaf:
            raise RuntimeError(f"{name} is a leaf that requires a gradient, and cannot be written")
    tensors = [t for group in (outputs, replaceable, others) for t in group.values()]
    # The tensors of a trace have no addresses to compare.
    if not torch.compiler.is_dynamo_compiling() and all(map(_has_addresses, tensors)):
        check_writes(outputs, replaceable, others)


def _has_addresses(tensor: Tensor | None) -> bool:
    return tensor is None or (type(tensor) in PLAIN_TENSORS and not tensor.is_meta)
