"""How the ops behave inside autograd: what they save and overwrite, and under its modes."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import normkern as nk

from . import formulas
from .backward import expected_gradients, gradients, incoming_for, with_leaves
from .cases import (
    ADD_LAYERNORM,
    ADD_RMSNORM,
    BF16,
    DIFFERENTIABLE,
    FP32,
    GELU_AND_MUL,
    LAYERNORM,
    OPS,
    PER_SAMPLE,
    RMSNORM,
    SILU_AND_MUL,
    VARIANTS,
    each,
    map_tensors,
    randn,
    tensors_of,
)
from .compare import assert_accurate, assert_identical, named
from .probes import OperatorCalls

SHAPE = (2, 9, 256)


@each("case", VARIANTS)
def test_needing_a_gradient_does_not_change_the_result(case, device):
    arguments = case.arguments(SHAPE, device)
    assert_identical(case.op(**with_leaves(arguments)), case.op(**arguments))


@each("case", DIFFERENTIABLE)
def test_a_call_without_gradients_stays_out_of_autograd(case, device, monkeypatch):
    # The operators' autograd kernel leaves through this guard when no gradient is needed.
    guard = Mock(wraps=torch._C._AutoDispatchBelowAutograd)
    monkeypatch.setattr(torch._C, "_AutoDispatchBelowAutograd", guard)
    arguments = case.arguments(SHAPE, device)
    case.op(**arguments)
    with torch.no_grad():
        case.op(**with_leaves(arguments))
    assert guard.call_count == 0

    with OperatorCalls() as recorded:  # A mode might be a tracer, so it gets the other route.
        case.op(**arguments)
    assert guard.call_count > 0 and len(recorded.calls) == 1


@each("case", VARIANTS)
def test_only_arguments_and_the_sum_are_saved(case, device):
    arguments, saved = with_leaves(case.arguments(SHAPE, device)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        result = named(case.op(**arguments))
    held = [*tensors_of(arguments).values(), result.get("summed", arguments["input"])]
    assert saved and {t.data_ptr() for t in saved} <= {t.data_ptr() for t in held}


@pytest.mark.kernels_ci
@each("case", DIFFERENTIABLE)
def test_backward_overwrites_nothing(case, device):
    arguments = case.arguments(SHAPE, device)
    incoming = incoming_for(case.op(**arguments))
    tensors = {**tensors_of(arguments), **incoming}
    originals = map_tensors(torch.clone, tensors)
    gradients(case.op, arguments, incoming)
    assert_identical(tensors, originals)


def test_a_skip_connection_shares_its_gradient_with_the_norm(device):
    def around(norm):
        return lambda input, weight: input + norm(input.sin(), weight=weight)

    arguments = RMSNORM.but(FP32).arguments(SHAPE, device)
    incoming = {"out": randn(SHAPE, FP32, device)}
    expected = expected_gradients(around(formulas.rmsnorm), arguments, incoming)
    assert_accurate(gradients(around(nk.rmsnorm), arguments, incoming), *expected)


def test_gradients_accumulate_separately_in_input_and_residual(device):
    arguments = ADD_RMSNORM.arguments(SHAPE, device)
    incoming = {"out": randn(SHAPE, BF16, device)}
    once = gradients(nk.add_rmsnorm, arguments, incoming)
    leaves = with_leaves(arguments)
    normed, _ = nk.add_rmsnorm(**leaves)
    for _ in range(2):
        normed.backward(incoming["out"], retain_graph=True)
    found = {name: leaf.grad for name, leaf in leaves.items()}
    assert_identical(found, {name: 2 * gradient for name, gradient in once.items()})


WRITES = {
    "rmsnorm-into-input": (RMSNORM, "input"),
    "layernorm-into-input": (LAYERNORM, "input"),
    "layernorm-into-a-buffer": (LAYERNORM, "buffer"),
    "silu_and_mul-into-a-buffer": (SILU_AND_MUL, "buffer"),
    "gelu_and_mul-into-up": (GELU_AND_MUL, "up"),
    "add_rmsnorm-inplace": (ADD_RMSNORM, "inplace"),
    "add_layernorm-inplace": (ADD_LAYERNORM.but(input_scale=PER_SAMPLE), "inplace"),
}


@each("write", WRITES)
@pytest.mark.parametrize("frozen_rows", [False, True], ids=["all", "frozen-input"])
def test_writing_forms_have_the_same_gradients(write, frozen_rows, device):
    case, target = write

    def writing(**arguments):
        arguments = map_tensors(torch.clone, arguments)  # A leaf cannot be overwritten.
        if target == "inplace":
            case.op(**arguments, inplace=True)
            return arguments["input"], arguments["residual"]
        out = arguments.get(target, torch.empty(SHAPE, dtype=case.dtype, device=device))
        case.op(**arguments, out=out)
        return out

    arguments = case.arguments(SHAPE, device)
    names = list(tensors_of(arguments))
    names = names[1:] if frozen_rows and len(names) > 1 else names
    expected = case.op(**arguments)
    incoming = incoming_for(expected)
    assert_identical(writing(**with_leaves(arguments, names)), expected)
    assert_identical(
        gradients(writing, arguments, incoming, names),
        gradients(case.op, arguments, incoming, names),
    )


def test_a_leaf_is_not_overwritten(device):
    x = randn(SHAPE, BF16, device).requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        nk.inplace_rms_norm(x, None, 1e-6)


def test_a_leaf_residual_is_refused_before_the_input_is_written(device):
    x, residual = (randn(SHAPE, BF16, device) for _ in range(2))
    before = x.clone()
    with pytest.raises(RuntimeError, match="residual is a leaf"):
        nk.add_rmsnorm(x, residual.requires_grad_(), inplace=True)
    assert_identical(x, before)


@each("case", DIFFERENTIABLE)
def test_a_forward_mode_derivative_is_an_error(case, device):
    arguments = case.arguments(SHAPE, device)
    x = arguments.pop("input")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda input: case.op(input, **arguments), (x,), (x,))


@each("case", DIFFERENTIABLE)
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_checkpointing(case, reentrant, device):
    arguments = case.arguments(SHAPE, device)
    incoming = incoming_for(case.op(**arguments))
    leaves = with_leaves(arguments)

    def positional(*values):
        return case.op(**dict(zip(leaves, values)))

    result = named(checkpoint(positional, *leaves.values(), use_reentrant=reentrant))
    torch.autograd.backward(list(result.values()), list(incoming.values()))
    found = {name: leaf.grad for name, leaf in tensors_of(leaves).items()}
    assert_identical(found, gradients(case.op, arguments, incoming))


@each("case", {**OPS, **{f"{name}-fp32": case.but(FP32) for name, case in OPS.items()}})
def test_ops_ignore_autocast(case, device):
    def run():
        result = named(case.op(**arguments))
        if case.formula is None:
            return result
        return {**result, **gradients(case.op, arguments, incoming=result)}

    arguments = case.arguments(SHAPE, device)
    expected = run()
    with torch.autocast(device.type, BF16):
        assert_identical(run(), expected)
