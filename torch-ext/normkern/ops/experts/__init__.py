"""A mixture of experts, each a gated MLP."""

from __future__ import annotations

from torch import Tensor

from ...quantized import Quantized
from ..activation.options import Gating
from . import operators
from .stacks import packed


def routed_experts(
    input: Tensor,
    index: Tensor,
    routing_weights: Tensor,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    gate: str = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Gives each row of `input` the weighted sum of the results of the experts in its `index`.

    Expert `e` computes `F.linear(act_and_mul(F.linear(x, gate_up[e])), down[e])`, with its biases.
    `input` is `[T, H]`, `index` and `routing_weights` are `[T, k]`, `gate_up` is `[E, 2I, H]` and
    `down` is `[E, H, I]`. An index outside 0 to E − 1 adds nothing.
    """
    arguments = (
        input,
        index,
        routing_weights,
        *packed("gate_up", gate_up, gate_up_bias),
        *packed("down", down, down_bias),
        *Gating(activation, gate, limit, alpha, up_offset).pack(),
    )
    if out is None:
        return operators.routed_experts(*arguments)
    operators.routed_experts_out(out, *arguments)
    return out
