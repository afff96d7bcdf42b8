"""`torch.library.opcheck` on every operator, with the arguments that the public ops give it."""

import pytest
import torch

import normkern as nk
from normkern._dispatch.limits import impose_limits
from normkern.ops.modulation.fused import modulated_norm

from .backward import gradients, incoming_for
from .cases import ADD_RMSNORM, DIFFERENTIABLE, FP32, PRODUCERS, ROWS
from .glue import EACH_OP
from .images import FORMATS, Call, both_ways
from .probes import NAMESPACE, OperatorCalls, operator_names

SHAPE = (3, 128)
CASES = [
    *DIFFERENTIABLE.values(),
    ADD_RMSNORM.but(residual=ROWS.of(FP32)),
    *EACH_OP.values(),
]


def record_calls(device, limits):
    with OperatorCalls() as recorded:
        for case in CASES:
            arguments = case.arguments(SHAPE, device)
            result = case.op(**arguments)
            gradients(case.op, arguments, incoming_for(result))
            # The tables' gradients take another path than those of the other tensors.
            gradients(case.op, arguments, incoming_for(result), ["input"])
            if isinstance(result, tuple):
                case.op(**arguments, inplace=True)
            elif case.op is not nk.gated_rmsnorm:
                case.op(**arguments, out=result)
        for case in PRODUCERS.values():
            arguments = case.arguments(SHAPE, device)
            case.op(**arguments, out=case.op(**arguments))
        for groups, memory in zip((2, None), reversed(FORMATS.values())):
            call = Call((2, 8, 3, 4), groups, memory)
            arguments = call.arguments(device)
            call.op(**arguments, out=both_ways(call.op, arguments)["out"])
        x, residual, weight = ADD_RMSNORM.arguments(SHAPE, device).values()
        modulated_norm(x, weight, None, residual, None, 1e-6, 0.0, 0, False, weight, x, 1.0, True)
        impose_limits(torch.empty(1, device=device), *limits)
    return recorded.calls


def checkable(argument, differentiable):
    if not isinstance(argument, torch.Tensor):
        return argument
    # opcheck does arithmetic on its arguments, which float8 has none of.
    if argument.element_size() == 1:
        return torch.zeros_like(argument.view(torch.uint8))
    # New values, because it notices a write only where the write changes something.
    return torch.rand_like(argument).requires_grad_(differentiable)


@pytest.mark.parametrize("name", operator_names())
def test_opcheck(name, device, suite_limits):
    calls = [
        call for call in record_calls(device, suite_limits) if call[0].name() == NAMESPACE + name
    ]
    assert calls, f"record_calls never reaches {name}"
    differentiable = not any(part in name for part in ("_out", "_backward", "quant", "limits"))
    for operator, arguments in calls:
        torch.library.opcheck(operator, tuple(checkable(a, differentiable) for a in arguments))
