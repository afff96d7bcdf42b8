"""The operators of `routed_experts`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import Gradient, OutForm, checks, define
from ..activation import options
from ..linear.operators import without_autocast
from . import formulas
from .formulas import Mixture
from .stacks import PLAIN, Stack, schema

_INPUTS = (
    "Tensor input, Tensor index, Tensor routing_weights, "
    f"{schema('gate_up')}, {schema('down')}, {options.SCHEMA}"
)
_NAMES = [argument.split()[1] for argument in _INPUTS.split(",")]
# The places of `formulas.differentiable` among them.
_DIFFERENTIABLE = [
    _NAMES.index(name)
    for name in ("input", "routing_weights", "gate_up", "gate_up_bias", "down", "down_bias")
]


def _mixture(*args: Any) -> Mixture:
    return Mixture(args[0], args[1], args[2], Stack(*args[3:8]), Stack(*args[8:13]), args[13:])


def _allocate(*args: Any) -> Tensor:
    input, index, routing_weights, gate_up, down, gating = _mixture(*args)
    options.Gating.unpack(*gating)
    checks.rows(input)
    if input.dim() != 2:
        raise ValueError(f"input must be a matrix, not have shape {list(input.shape)}")
    checks.has_device("index", index, input.device)
    checks.has_dtype("index", index, torch.int64, torch.int32)
    if index.dim() != 2 or index.shape[0] != input.shape[0]:
        raise ValueError(f"index must have a row for each token, not shape {list(index.shape)}")
    checks.like("routing_weights", routing_weights, index, *checks.parameter_dtypes(input))

    if (gate_up.bits == PLAIN) != (down.bits == PLAIN):
        raise ValueError("down must be quantised if gate_up is, and only then")
    experts, rows, width = gate_up.checked_shape("gate_up", input)
    if width != input.shape[1] or rows % 2 != 0:
        raise ValueError(
            f"gate_up must have an even number of rows of the input's width, {input.shape[1]}, "
            f"not {rows} of {width}"
        )
    wanted, shape = [experts, width, rows // 2], list(down.checked_shape("down", input))
    if shape != wanted:
        raise ValueError(f"down must have shape {wanted}, not {shape}")
    return input.new_empty(input.shape)


def _mix(*args: Any) -> Tensor:
    out = _allocate(*args)
    with without_autocast(out):
        return out.copy_(formulas.mix(_mixture(*args)))


def _save(ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
    ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
    ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    args = [
        other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others)
    ]
    wanted = [ctx.needs_input_grad[place] for place in _DIFFERENTIABLE]
    found = dict(zip(_DIFFERENTIABLE, _find_gradients(grad, *args, wanted)))
    return tuple(found.get(place) for place in range(len(args)))


def _gradients(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    with without_autocast(grad):
        return tuple(formulas.gradients(grad, _mixture(*args[:-1]), args[-1]))


def _allocate_gradients(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        tensor.new_empty(tensor.shape) if tensor is not None and is_wanted else None
        for tensor, is_wanted in zip(formulas.differentiable(_mixture(*args[:-1])), args[-1])
    )


def _reads(*args: Any) -> tuple[checks.Named, checks.Named]:
    return {}, {name: arg for name, arg in zip(_NAMES, args) if isinstance(arg, Tensor)}


routed_experts = define(
    "experts",
    f"routed_experts({_INPUTS}) -> Tensor",
    cpu=_mix,
    fake=_allocate,
    gradient=Gradient(_save, _backward),
)
routed_experts_out = OutForm(_allocate, _reads, _mix, routed_experts).define(
    "experts", f"routed_experts_out(Tensor(a!) out, {_INPUTS}) -> ()"
)
# It is an operator so that a compiler does not trace its loop, which depends on the index.
_find_gradients = define(
    None,
    f"routed_experts_backward(Tensor grad, {_INPUTS}, bool[] wanted)"
    f" -> ({', '.join(['Tensor?'] * len(_DIFFERENTIABLE))})",
    cpu=_gradients,
    fake=_allocate_gradients,
    gradient=_gradients,
)
