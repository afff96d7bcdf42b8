"""The operators of an RMSNorm that is followed by a rotation.

Their rows are what the norm spans. If `heads` is not 0, each row consists of that many heads, and
the tables have a dimension for them before their last.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import Gradient, OutForm, checks, define, on_copy_of_input
from ..._ops import ops
from ..norm import formulas as norm_formulas
from ..norm import gradients as norm_gradients
from ..norm import options as norm_options
from ..norm.operators import check_fused
from ..norm.operators import check_inputs as check_norm_inputs
from ..rmsnorm import operators as rmsnorm
from . import formulas, operators
from .options import SCHEMA, Rotation

# The kernels keep a whole row in one block. rope/rope.h has the same number.
MAX_WIDTH = 8192

_INPUTS = f"Tensor input, Tensor? weight, {norm_options.SCHEMA}, int heads, {SCHEMA}"


class _Call:
    """An operator's arguments, by name."""

    def __init__(self, *args: Any) -> None:
        self.input, self.weight, *self.norm = args[:5]
        self.heads, self.cos, self.sin, *rotation = args[5:]
        self.rotation = tuple(rotation)

    def by_head(self, rows: Tensor) -> Tensor:
        if not self.heads:
            return rows
        return rows.reshape(*rows.shape[:-1], self.heads, rows.shape[-1] // self.heads)

    def check(self) -> Rotation:
        check_norm_inputs(self.input, self.weight, None, None, None, None, self.norm[0])
        check_fused(self.input, flags=self.norm[2])
        return operators.check_inputs(self.by_head(self.input), self.cos, self.sin, *self.rotation)

    def normed(self) -> Tensor:
        return self.by_head(rmsnorm.norm(self.input, self.weight, None, None, *self.norm))

    def result(self) -> Tensor:
        turned = operators.rope(self.normed(), self.cos, self.sin, *self.rotation)
        return turned.reshape(self.input.shape)


def _allocate(*args: Any) -> Tensor:
    return operators.new_result(args[0], _Call(*args).check())


def _norm_and_rope(*args: Any) -> Tensor:
    return _allocate(*args).copy_(_in_two_steps(*args))


def _save(ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
    ctx.save_for_backward(*args[:2], *args[6:8])
    ctx.options = args[2:6], args[8:]


def _of_norm_and_rope(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (input, weight, cos, sin), (before, after) = ctx.saved_tensors, ctx.options
    args = (input, weight, *before, cos, sin, *after)
    for_weight, for_tables = ctx.needs_input_grad[1], any(ctx.needs_input_grad[6:8])
    if for_tables or (for_weight and not norm_gradients.is_shared(weight)):
        # The fused kernel lacks these gradients, so the two backward passes run in turn.
        call = _Call(*args)
        normed = call.normed() if for_tables else None
        of_normed, *of_tables = operators.gradients(
            call.by_head(grad), normed, cos, sin, after, for_tables
        )
        wanted = norm_gradients.ROWS | norm_gradients.WEIGHT * for_weight
        saved = (input, weight, None, None)
        found = rmsnorm.gradients(of_normed.reshape(input.shape), None, saved, call.norm, wanted)
    else:
        found, of_tables = backward(grad, *args, for_weight), [None, None]
    return *found[:2], *[None] * len(before), *of_tables, *[None] * len(after)


def _reads(*args: Any) -> tuple[checks.Named, checks.Named]:
    call = _Call(*args)
    return {"input": call.input}, {"weight": call.weight, "cos": call.cos, "sin": call.sin}


def _in_two_steps(*args: Any) -> Tensor:
    return _Call(*args).result()


def _gradient_formulas(grad: Tensor, *args: Any) -> tuple[Tensor, Tensor | None]:
    call, for_weight = _Call(*args[:-1]), args[-1]
    rotation = Rotation.unpack(*call.rotation)
    back = Rotation(rotation.pairing, rotation.rotary_dim, transposed=True)
    of_normed = formulas.rotate(call.by_head(grad), call.cos, call.sin, back).reshape(grad.shape)
    of_input, of_weight, _, _ = norm_formulas.norm_gradients(
        of_normed, None, call.input, call.weight, None, None, rmsnorm.options(*call.norm)
    )
    wanted = of_weight.to(call.weight.dtype) if for_weight and of_weight is not None else None
    return of_input.to(call.input.dtype), wanted


def _allocate_gradients(
    grad: Tensor, input: Tensor, weight: Any, *args: Any
) -> tuple[Tensor, Tensor | None]:
    return torch.empty_like(input), weight.new_empty(weight.shape) if args[-1] else None


def _gradients(*args: Any) -> tuple[Tensor | None, ...]:
    pairs = zip(_allocate_gradients(*args), _gradient_formulas(*args))
    return tuple(None if out is None or found is None else out.copy_(found) for out, found in pairs)


rmsnorm_rope = define(
    "rope",
    f"rmsnorm_rope({_INPUTS}) -> Tensor",
    cpu=_norm_and_rope,
    fake=_allocate,
    gradient=Gradient(_save, _of_norm_and_rope),
)
rmsnorm_rope_out = OutForm(_allocate, _reads, _in_two_steps, on_copy_of_input(rmsnorm_rope)).define(
    "rope", f"rmsnorm_rope_out(Tensor(a!) out, {_INPUTS}) -> ()"
)
_wide_out = OutForm(_allocate, _reads, _in_two_steps, on_copy_of_input(_in_two_steps))
backward = define(
    "rope",
    f"rmsnorm_rope_backward(Tensor grad, {_INPUTS}, bool for_weight) -> (Tensor, Tensor?)",
    cpu=_gradients,
    fake=_allocate_gradients,
    gradient=_gradient_formulas,
)


def run(out: Tensor | None, *args: Any) -> Tensor:
    """The fused operator, or for rows that are too wide for it, its two steps."""
    input = args[0]
    has_rows = isinstance(input, Tensor) and not input.is_nested and input.dim() > 0
    if has_rows and input.shape[-1] > MAX_WIDTH:
        checks.argument_types(ops.rmsnorm_rope.default, args)
        if out is None:
            return _norm_and_rope(*args)
        checks.required("out", out)
        _wide_out.fill_by_copy(out, *args)
        return out
    if out is None:
        return rmsnorm_rope(*args)
    rmsnorm_rope_out(out, *args)
    return out
