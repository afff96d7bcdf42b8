"""`torch.library.opcheck` on every operator, with the arguments that the public ops give it."""

import pytest
import torch

import normkern as nk
from normkern._operators.limits import impose_limits

from .backward import gradients, incoming_for
from .cases import (
    ADD_RMSNORM,
    FP32,
    GATED_RMSNORM,
    GELU_AND_MUL,
    LAYERNORM,
    PRODUCERS,
    ROWS,
    SILU_AND_MUL,
)
from .probes import NAMESPACE, OperatorCalls

SHAPE = (3, 128)
CASES = [LAYERNORM, GATED_RMSNORM, ADD_RMSNORM.but(residual=ROWS.of(FP32)), SILU_AND_MUL]
OPERATORS = sorted(
    name.removeprefix(NAMESPACE)
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith(NAMESPACE)
)


def record_calls(device, limits):
    with OperatorCalls() as recorded:
        for case in CASES:
            arguments = case.arguments(SHAPE, device)
            gradients(case.op, arguments, incoming_for(case.op(**arguments)))
        for case in PRODUCERS.values():
            case.op(**case.arguments(SHAPE, device))
        gate, up = GELU_AND_MUL.arguments(SHAPE, device).values()
        nk.gelu_and_mul(gate, up, out=torch.empty_like(gate))
        impose_limits(gate, *limits)
    return recorded.calls


def checkable(argument, differentiable):
    if not isinstance(argument, torch.Tensor):
        return argument
    # opcheck does arithmetic on its arguments, which float8 has none of.
    if argument.element_size() == 1:
        return torch.zeros_like(argument.view(torch.uint8))
    # New values, because it notices a write only where the write changes something.
    return torch.rand_like(argument).requires_grad_(differentiable)


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, device, suite_limits):
    calls = [
        call for call in record_calls(device, suite_limits) if call[0].name() == NAMESPACE + name
    ]
    assert calls, f"record_calls never reaches {name}"
    for operator, arguments in calls:
        differentiable = name.endswith("_with_grad")
        torch.library.opcheck(operator, tuple(checkable(a, differentiable) for a in arguments))
