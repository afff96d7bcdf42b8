"""The gradients of `input * (scale + offset) + addend`. Roundings count as identities."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ..._dispatch import checks, define
from . import formulas

Gradients = tuple[Optional[Tensor], ...]

# Short stripes make the sums a large share of the traffic. Long ones leave a GPU short of work,
# unless the tensor has this many elements for each token of a stripe.
_ELEMENTS_AT_ONCE = 2**18
# PyTorch adds up a column's stripes with few threads, so many are slow however narrow they are.
_MANY_STRIPES = 1024
_SHORTEST_STRIPE, _LONGEST_STRIPE, _LONGEST_RAGGED_STRIPE = 4, 128, 32


class Wanted(NamedTuple):
    """A gradient that autograd has asked for."""

    shape: Sequence[int]
    dtype: torch.dtype


def save(ctx: Any, tensors: Sequence[Tensor | None], needed: Sequence[bool], offset: float) -> None:
    """`tensors` are the input, the scale and the addend, and `needed` is in the same order."""
    ctx.save_for_backward(tensors[0] if needed[1] else None, tensors[1])
    ctx.wanted = [
        Wanted(tensor.shape, tensor.dtype) if need and tensor is not None else None
        for tensor, need in zip(tensors, needed)
    ]
    ctx.offset = offset


def of_modulation(ctx: Any, grad: Tensor) -> Gradients:
    """Of the input, the scale and the addend."""
    (input, scale), (for_input, for_scale, for_addend) = ctx.saved_tensors, ctx.wanted
    if grad.numel() == 0:
        return tuple(like and grad.new_zeros(like.shape, dtype=like.dtype) for like in ctx.wanted)
    # A residual's gradient is the incoming one as it is.
    passes_through = for_addend is not None and for_addend.shape == grad.shape
    sums = [for_scale, None if passes_through else for_addend]
    if not (for_input or any(sums)):
        return None, None, grad

    *leading, tokens, width = grad.shape if grad.dim() > 1 else (1, *grad.shape)
    by_token = any(_varies_by_token(t.shape) for t in (scale, *sums) if t is not None)
    stripes = tokens if by_token else -(-tokens // _stripe_length(grad.numel(), tokens, width))
    striped = (*leading, stripes, width)

    def by_sample(tensor: Tensor, rows: int) -> Tensor:
        return tensor.expand(*leading, rows, width).reshape(math.prod(leading), rows, width)

    # Sums that are complete take their final dtype at once.
    dtypes = [like and (like.dtype if like.shape == striped else torch.float32) for like in sums]
    dtypes.insert(0, for_input and for_input.dtype)
    of_input, *found = backward(
        by_sample(grad, tokens).contiguous(),
        None if input is None else by_sample(input, tokens).contiguous(),
        by_sample(scale, tokens if by_token else 1),
        ctx.offset,
        stripes,
        *(dtype and checks.FLOATS.index(dtype) for dtype in dtypes),
    )
    of_scale, of_addend = (
        like and part.reshape(striped).sum_to_size(like.shape) for like, part in zip(sums, found)
    )
    of_input = for_input and of_input.reshape(grad.shape)
    return of_input, of_scale, grad if passes_through else of_addend


def _stripe_length(elements: int, tokens: int, width: int) -> Any:
    at_once, longest = _ELEMENTS_AT_ONCE, _LONGEST_STRIPE
    if width % 8:  # Such rows load more slowly, so the GPU needs more stripes to keep it busy.
        at_once, longest = 2 * at_once, _LONGEST_RAGGED_STRIPE
    length = torch.sym_max(elements // at_once, tokens // _MANY_STRIPES)
    return torch.sym_min(torch.sym_max(length, _SHORTEST_STRIPE), longest)


def _varies_by_token(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and shape[-2] != 1


def _allocate(grad: Tensor, input: Any, scale: Tensor, _: float, stripes: int, *codes: Any) -> Any:
    samples, tokens, width = grad.shape
    return tuple(
        None if code is None else grad.new_empty((samples, rows, width), dtype=checks.FLOATS[code])
        for rows, code in zip((tokens, stripes, stripes), codes)
    )


def _formulas(
    grad: Tensor, input: Any, scale: Tensor, offset: float, stripes: int, *codes: Any
) -> Gradients:
    grad = grad.float()
    results = (
        lambda: grad * (scale.float() + offset),
        lambda: formulas.stripe_sums(grad * input, stripes),
        lambda: formulas.stripe_sums(grad, stripes),
    )
    return tuple(
        None if code is None else result().to(checks.FLOATS[code]).contiguous()
        for result, code in zip(results, codes)
    )


# The last three arguments ask for the results, each by the position of its dtype in FLOATS.
backward = define(
    "modulation",
    "modulation_backward(Tensor grad, Tensor? input, Tensor scale, float offset, SymInt stripes,"
    " int? for_input, int? for_scale, int? for_addend) -> (Tensor?, Tensor?, Tensor?)",
    cpu=_formulas,
    fake=_allocate,
    gradient=_formulas,
)
