"""What a rewritten forward calls in place of an expression.

Each function takes the expression's operands, and evaluates it as it was written whenever the
kernel would not do the same.
"""

from __future__ import annotations

from typing import Any, Callable

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from .._operators import checks
from .._operators.activation import act_and_mul, act_and_mul_with_grad, direct_act_and_mul
from .._options import ACTIVATIONS, STEPWISE
from .activations import Activation
from .calls import PLAIN, is_row_major, kernels_take, run_norm, unchanged
from .norms import Norm
from .plans import Plan
from .slots import ACTIVE, is_bare


def gating(activation: Activation, up_first: bool) -> Callable[..., Any]:
    """For `act(gate) * up`, or `up * act(gate)`."""
    name, source, settings = activation
    code = ACTIVATIONS[name]

    def gated(owner: nn.Module, act: Any, gate: Any, up: Any) -> Any:
        if (
            ACTIVE in owner.__dict__
            and (
                act is source or (type(act) is source and is_bare(act) and unchanged(act, settings))
            )
            and kernels_take(gate)
            and type(up) in PLAIN
            and is_row_major(gate)
            and is_row_major(up)
        ):
            try:
                traced = is_dynamo_compiling()
                if traced:
                    checks.gate_and_up(gate, up)
                if is_grad_enabled() and (gate.requires_grad or up.requires_grad):
                    return act_and_mul_with_grad(gate, up, code)
                return (act_and_mul if traced else direct_act_and_mul)(gate, up, code)
            except ValueError:
                pass
        return up * act(gate) if up_first else act(gate) * up

    return gated


def modulation(kind: Norm, cls: type[nn.Module]) -> Callable[..., Any]:
    """For `norm(x) * (1 + scale)`, with or without `+ shift`, where the norm has no parameters."""

    def modulated(owner: nn.Module, norm: Any, x: Any, scale: Any, *shifts: Any) -> Any:
        if ACTIVE in owner.__dict__ and type(norm) is cls and is_bare(norm):
            plan = kind.plan_for(norm, x, None, None, None)
            if (
                plan is not None
                and plan.dtype == x.dtype
                and all(type(t) in PLAIN and t.dtype == x.dtype for t in (scale, *shifts))
                and (is_row_major(x) or not plan.keeps_layout)
            ):
                fused = Plan(plan.eps, 1.0, plan.flags | STEPWISE, plan.dtype, False)
                try:
                    return run_norm(fused, x, scale, shifts[0] if shifts else None, None)
                except ValueError:
                    pass
        scaled = norm(x) * (1 + scale)
        return scaled + shifts[0] if shifts else scaled

    return modulated
