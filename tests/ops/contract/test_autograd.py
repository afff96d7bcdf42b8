"""How the ops behave inside autograd: what they save and overwrite, and under its modes."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ops.registry import EACH_KERNEL, EACH_OP, EACH_OPTION, differentiable
from ops.support.backward import (
    both_ways,
    gradients,
    incoming_for,
    reached_from,
    with_incoming,
    with_leaves,
)
from ops.support.case import Promise
from ops.support.compare import assert_identical, named
from ops.support.marks import each
from ops.support.probes import OperatorCalls
from ops.support.quantized import weight_parts
from ops.support.tensors import BF16, FP32, floats_of, map_tensors, tensors_of


@each("case", differentiable(EACH_OPTION))
def test_needing_a_gradient_changes_no_bit_and_saves_only_arguments_and_the_sum(case, device):
    arguments, saved = case.arguments(case.shapes.small, device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        result = named(case.op(**with_leaves(arguments)))
    assert_identical(result, case.op(**arguments))
    if Promise.SAVES_ONLY_ARGUMENTS not in case.exemptions:
        given = {**tensors_of(arguments), **weight_parts(arguments)}
        held = [*given.values(), result.get("summed", arguments["input"])]
        assert saved and {t.data_ptr() for t in saved} <= {t.data_ptr() for t in held}


@each("case", differentiable(EACH_OP))
def test_a_call_without_gradients_stays_out_of_autograd(case, device, monkeypatch):
    # The operators' autograd kernel leaves through this guard when no gradient is needed.
    guard = Mock(wraps=torch._C._AutoDispatchBelowAutograd)
    monkeypatch.setattr(torch._C, "_AutoDispatchBelowAutograd", guard)
    arguments = case.arguments(case.shapes.small, device)
    case.op(**arguments)
    with torch.no_grad():
        case.op(**with_leaves(arguments))
    assert guard.call_count == 0

    with OperatorCalls() as recorded:  # A mode might be a tracer, so it gets the other route.
        case.op(**arguments)
    assert guard.call_count > 0 and len(recorded.calls) == 1


@pytest.mark.kernels_ci
@each("case", differentiable(EACH_KERNEL))
def test_backward_overwrites_nothing_and_repeats(case, device):
    arguments, incoming = with_incoming(case, case.shapes.several_blocks, device)
    tensors = {**tensors_of(arguments), **incoming}
    originals = map_tensors(torch.clone, tensors)
    for names in case.subsets(arguments):
        reached = reached_from(names, incoming)
        first, second = (gradients(case.op, arguments, reached, names) for _ in range(2))
        assert_identical(second, first, str(names))
    assert_identical(tensors, originals)


@each("case", differentiable(EACH_OP))
def test_a_forward_mode_derivative_is_an_error(case, device):
    arguments = case.arguments(case.shapes.small, device)
    x = arguments.pop("input")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda input: case.op(input, **arguments), (x,), (x,))


@each("case", differentiable(EACH_OP))
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_checkpointing(case, reentrant, device):
    arguments = case.arguments(case.shapes.small, device)
    incoming = incoming_for(case.op(**arguments))
    leaves = with_leaves(arguments)

    def positional(*values):
        return case.op(**dict(zip(leaves, values)))

    result = named(checkpoint(positional, *leaves.values(), use_reentrant=reentrant))
    torch.autograd.backward(list(result.values()), list(incoming.values()))
    found = {name: leaf.grad for name, leaf in floats_of(leaves).items()}
    assert_identical(found, gradients(case.op, arguments, incoming))


@each("case", EACH_KERNEL)
def test_ops_ignore_autocast(case, device):
    for dtype in dict.fromkeys([case.dtype, FP32]):
        arguments = case.but(dtype=dtype).arguments(case.shapes.small, device)
        names = None if case.formula else []
        expected = both_ways(case.op, arguments, names)
        with torch.autocast(device.type, BF16):
            assert_identical(both_ways(case.op, arguments, names), expected, f"{dtype}")
