"""Launches for a stream of tokens that is a transposed view, as a patch embedding leaves it.

Such a tensor has the shape [samples, tokens, width], and in memory its tokens lie side by side. The
functions here fill a result of either layout, and raise a `ValueError` where that would not pay.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ops.modulation.operators import modulate_out, scaled_add_out
from ...ops.norm.options import Packed
from ..steps.norm_calls import Norm

# A norm takes a launch for each sample that has factors of its own, up to this many.
MOST_SAMPLES = 4
# An elementwise kernel runs along the tokens, in runs of one of these lengths. The binding writes
# each factor out over one run, so there have to be enough runs for that to be a small tensor.
_RUNS = range(256, 31, -8)
_FEWEST_RUNS = 16
FEWEST_TOKENS = _FEWEST_RUNS * _RUNS[-1]


def is_column_major(x: Tensor) -> bool:
    if x.dim() != 3 or min(x.shape[1:]) < 2 or x.stride(1) != 1:
        return False
    return x.stride(2) > 1 and (x.shape[0] == 1 or x.stride(0) > x.stride(2))


def run_length(tokens: int) -> int | None:
    return next((n for n in _RUNS if tokens % n == 0 and tokens >= _FEWEST_RUNS * n), None)


def add(out: Tensor, x: Tensor, residual: Tensor, gate: Tensor | None, stepwise: bool) -> Tensor:
    """`residual + x * gate`. The binding copies an operand whose layout is not that of `out`.

    That copy moves as many bytes as the product which the kernel saves, so there may be only one.
    """
    if gate is None:
        return torch.add(residual, x, out=out)
    if is_column_major(x) == is_column_major(residual) != is_column_major(out):
        raise ValueError("both operands would be copied")
    scaled_add_out(*_along_memory([out, x, residual], [gate]), stepwise)
    return out


def modulate(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor | None, *options: Any) -> Tensor:
    modulate_out(*_along_memory([out, x], [scale, shift]), *options)
    return out


def normalise(norm: Norm, out: Tensor, x: Tensor, weight: Any, bias: Any, packed: Packed) -> Tensor:
    """The column kernels write either layout, but take only one row of weights in a launch."""
    samples = x.shape[0] if is_column_major(x) and any(map(_has_samples, (weight, bias))) else 1
    tensors = (out, x, weight, bias)
    parts = (t.unbind() if samples > 1 and _has_samples(t) else [t] * samples for t in tensors)
    for part, *inputs in zip(*parts):
        norm.operators.norm_out(part, None, *inputs, None, None, *packed)
    return out


def can_be_parameters(x: Tensor, *factors: Tensor | None) -> bool:
    """Whether `normalise` takes those as its weight and bias, and copies nothing."""
    has_few = x.shape[0] <= MOST_SAMPLES or not any(map(_has_samples, factors))
    return not is_column_major(x) or (has_few and not any(map(_has_tokens, factors)))


def _has_samples(x: Tensor | None) -> bool:
    return x is not None and x.dim() == 3 and x.shape[0] > 1


def _has_tokens(x: Tensor | None) -> bool:
    return x is not None and x.dim() > 1 and x.shape[-2] > 1


def _along_memory(streams: list[Tensor], factors: list[Tensor | None]) -> list[Tensor | None]:
    """The operands of an elementwise kernel, viewed so that the first has dense rows."""
    if not is_column_major(streams[0]):
        return [*streams, *factors]
    samples, tokens, width = streams[0].shape
    length = run_length(tokens)
    if length is None or any(map(_has_tokens, factors)):
        raise ValueError("the factors would be written out in full")

    def in_runs(x: Tensor) -> Tensor:
        by_sample, by_token, by_column = x.stride()
        strides = (by_sample, by_column, by_token * length, by_token)
        return x.as_strided((samples, width, tokens // length, length), strides)

    def over_a_run(x: Tensor) -> Tensor:
        shape = (samples if _has_samples(x) else 1, width, 1, length)
        return x.as_strided(shape, (x.stride(0), x.stride(-1), 0, 0))

    return [*map(in_runs, streams), *(None if x is None else over_a_run(x) for x in factors)]
