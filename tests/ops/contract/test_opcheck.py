"""`torch.library.opcheck` on every operator, with the arguments that the public ops give it."""

import re

import pytest
import torch

from normkern._dispatch.limits import impose_limits
from ops.registry import EACH_OP, FAMILIES, differentiable
from ops.support.backward import gradients, incoming_for
from ops.support.case import distinct
from ops.support.marks import each
from ops.support.probes import NAMESPACE, OperatorCalls, operator_names
from ops.support.tensors import floats_of
from ops.support.writes import overwrite

WITHOUT_GRADIENT = (
    r"_out|_backward|quant(?!ized_linear)|limits|cache|decode|search|biased"
    r"|::(joined|gated)_linear"
)
# No public op calls these. tests/quantization/test_transforms.py and
# families/quantize/test_scaled_product.py have them.
OF_LAYERS = ("quantize_and_multiply", "scaled_product")


def call_every_form(case, arguments, subsets):
    result = case.op(**arguments)
    for names in filter(None, subsets):
        gradients(case.op, arguments, incoming_for(result), names)
    for target in case.targets()[:1]:
        overwrite(case, arguments, target, result)


def record_calls(device, limits):
    with OperatorCalls() as recorded:
        for case in EACH_OP.values():
            arguments = case.arguments(case.shapes.routes[0], device)
            # The tables' gradients take another path than those of the other tensors.
            subsets = distinct(floats_of(arguments), ["input"]) if case.formula else []
            call_every_form(case, arguments, subsets)
        for family in FAMILIES.values():
            if family.call_other_operators:
                family.call_other_operators(device)
        impose_limits(torch.empty(1, device=device), *limits)
    return recorded.calls


def checkable(argument, differentiable):
    if not isinstance(argument, torch.Tensor) or argument.dtype == torch.int64:
        return argument
    # opcheck does arithmetic on its arguments, which float8 has none of.
    if argument.element_size() == 1:
        return torch.zeros_like(argument.view(torch.uint8))
    if not argument.is_floating_point():
        return argument.clone()
    # New values, because it notices a write only where the write changes something.
    return torch.rand_like(argument).requires_grad_(differentiable)


def opcheck(operator, arguments):
    trains = not re.search(WITHOUT_GRADIENT, operator.name())
    torch.library.opcheck(operator, tuple(checkable(argument, trains) for argument in arguments))


def signature(operator, arguments):
    """Calls that agree in this differ only in values, which `checkable` replaces."""
    kinds = [
        (a.dtype, a.shape, a.stride()) if isinstance(a, torch.Tensor) else a for a in arguments
    ]
    return operator, str(kinds)


@pytest.mark.parametrize("name", [name for name in operator_names() if name not in OF_LAYERS])
def test_opcheck(name, device, suite_limits):
    calls = {
        signature(*call): call
        for call in record_calls(device, suite_limits)
        if call[0].name() == NAMESPACE + name
    }
    assert calls, f"no case in the registry reaches {name}"
    for operator, arguments in calls.values():
        opcheck(operator, arguments)


@each("case", differentiable(EACH_OP))
def test_opcheck_on_an_input_that_is_not_contiguous(case, device):
    arguments = case.arguments(case.shapes.routes[0], device)
    arguments["input"] = arguments["input"].transpose(0, 1).contiguous().transpose(0, 1)
    with OperatorCalls() as recorded:
        call_every_form(case, arguments, [case.trained(arguments)])
    calls = dict(recorded.calls)
    forms = 1 + bool(case.targets()) + bool(case.stable_gradients())
    assert len(calls) >= forms, (
        "a new result, a given one and a backward pass each have an operator"
    )
    for operator, values in calls.items():
        opcheck(operator.overloadpacket.default, values)
