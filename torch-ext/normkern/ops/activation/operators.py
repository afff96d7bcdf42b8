"""The operators of the gated activations. Without `up`, `input` holds both it and the gate."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._codes.buffers import Buffer
from ..._dispatch import Gradient, OutForm, checks, define
from ..quantize.producer import Producer, Rows
from . import formulas
from .options import SCHEMA, Gating

_INPUTS = f"Tensor input, Tensor? up, {SCHEMA}"


def operands(input: Tensor, up: Tensor | None, *packed: Any) -> tuple[Tensor, Tensor, Gating]:
    """The gate, `up` and the options, checked."""
    gating = Gating.unpack(*packed)
    if up is None:
        if input.dim() > 0 and input.shape[-1] % 2 != 0:
            raise ValueError(f"input must have an even width without up, not {input.shape[-1]}")
        checks.has_rows(input.shape and (*input.shape[:-1], input.shape[-1] // 2))
        input, up = formulas.split(input, gating.gate)
    elif gating.gate != "first":
        raise ValueError("gate applies to a packed input only; with up, the input is the gate")
    checks.rows(input)
    checks.like("up", up, input, input.dtype)
    return input, up, gating


def _allocate(*inputs: Any) -> Tensor:
    gate, _, _ = operands(*inputs)
    return gate.new_empty(gate.shape)


def _act_and_mul(*inputs: Any) -> Tensor:
    return _allocate(*inputs).copy_(formulas.act_and_mul(*operands(*inputs)))


def _save(ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
    ctx.save_for_backward(*args[:2])
    ctx.packed = args[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:2]
    return *backward(grad, *ctx.saved_tensors, *ctx.packed, *wanted), *[None] * len(ctx.packed)


act_and_mul = define(
    "activation",
    f"act_and_mul({_INPUTS}) -> Tensor",
    cpu=_act_and_mul,
    fake=_allocate,
    gradient=Gradient(_save, _backward),
)


def _reads(*inputs: Any) -> tuple[checks.Named, checks.Named]:
    gate, up, gating = operands(*inputs)
    if gating.gate == "even":
        return {}, {"input": inputs[0]}
    return {"input": gate, "up": up}, {}


def _on_copies(input: Tensor, up: Tensor | None, *packed: Any) -> Tensor:
    """The backward pass reads both inputs, and `out` may be about to replace either."""
    return act_and_mul(input.clone(), None if up is None else up.clone(), *packed)


act_and_mul_out = OutForm(_allocate, _reads, _act_and_mul, _on_copies).define(
    "activation", f"act_and_mul_out(Tensor(a!) out, {_INPUTS}) -> ()"
)


def _gradients(grad: Tensor, input: Tensor, up: Tensor | None, *args: Any) -> tuple[Any, ...]:
    gate, factor, gating = operands(input, up, *args[:-2])
    parts = formulas.act_and_mul_gradients(grad, gate, factor, gating)
    found: tuple[Any, ...] = (formulas.join(*parts, gating.gate), None) if up is None else parts
    return tuple(
        gradient.to(input.dtype).contiguous() if wanted else None
        for gradient, wanted in zip(found, args[-2:])
    )


def _allocate_gradients(grad: Tensor, *args: Any) -> tuple[Any, ...]:
    return tuple(t.new_empty(t.shape) if wanted else None for t, wanted in zip(args, args[-2:]))


backward = define(
    "activation",
    f"act_and_mul_backward(Tensor grad, {_INPUTS}, bool for_input, bool for_up)"
    " -> (Tensor?, Tensor?)",
    cpu=_gradients,
    fake=_allocate_gradients,
    gradient=_gradients,
)


class _QuantizingActivation(Producer):
    inputs = _INPUTS

    def describe(self, *inputs: Any) -> tuple[tuple[int, ...], dict[str, Buffer]]:
        return operands(*inputs)[0].shape, {}

    def compute(self, *inputs: Any) -> Rows:
        return Rows(formulas.act_and_mul(*operands(*inputs)), {})

    def reads(self, input: Tensor, up: Tensor | None, *_: Any) -> tuple[checks.Named, checks.Named]:
        return {}, {"input": input, "up": up}


producer = _QuantizingActivation("activation_quant", name="act_and_mul_quant")
