"""The gradients of rotations, gates and modulations against fp64, in each of autograd's modes."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from .backward import expected_gradients, gradients, incoming_for, with_leaves
from .cases import BF16, FP32, each, map_tensors, tensors_of
from .compare import assert_accurate, assert_follows, assert_identical
from .formulas import in_fp64
from .glue import EACH_OP, GLUE, SHAPE, assert_within_bounds, both_ways

IN_FP32 = {name: case.but(FP32) for name, case in GLUE.items()}


def assert_near(found, exact):
    """As near as a few dozen steps in fp32 leave them."""
    __tracebackhide__ = True
    assert found.keys() == exact.keys()
    for name, tensor in found.items():
        assert tensor.shape == exact[name].shape, name
        assert (tensor - exact[name]).norm() <= 1e-5 * exact[name].norm(), name


def subsets(arguments):
    """Which arguments need a gradient decides which kernel runs."""
    names = list(tensors_of(arguments))
    without_tables = [name for name in names if name not in ("cos", "sin")]
    return dict.fromkeys(map(tuple, [names, without_tables, *([name] for name in names)]))


@pytest.mark.kernels_ci
@each("case", GLUE)
def test_is_as_accurate_as_eager_autograd(case, device):
    arguments = case.arguments((3, 17, 4, 128), device)
    result = case.op(**arguments)
    assert_follows(case.formula, arguments, result)
    incoming = incoming_for(result)
    for names in subsets(arguments):
        expected = expected_gradients(case.formula, arguments, incoming, names)
        assert_accurate(gradients(case.op, arguments, incoming, names), *expected, str(names))


@each("case", GLUE)
def test_each_gradient_by_itself(case, device):
    arguments = case.arguments((2, 3, 3, 26), device)
    for names in subsets(arguments):
        assert_within_bounds(case.op, arguments, names, str(names))


@each("case", GLUE)
def test_only_arguments_are_saved_and_the_result_is_the_same(case, device):
    arguments, saved = case.arguments(SHAPE, device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        result = case.op(**with_leaves(arguments))
    assert_identical(result, case.op(**arguments))
    held = {tensor.data_ptr() for tensor in tensors_of(arguments).values()}
    assert saved and {tensor.data_ptr() for tensor in saved} <= held


@each("case", GLUE)
def test_backward_overwrites_nothing_and_repeats(case, device):
    arguments = case.arguments((3, 67, 3, 64), device)
    incoming = incoming_for(case.op(**arguments))
    tensors = {**tensors_of(arguments), **incoming}
    originals = map_tensors(torch.clone, tensors)
    for names in subsets(arguments):
        first, second = (gradients(case.op, arguments, incoming, names) for _ in range(2))
        assert_identical(second, first, str(names))
    assert_identical(tensors, originals)


@each("case", GLUE)
def test_the_gradient_of_a_sum_has_stride_zero(case, device):
    arguments = case.arguments(SHAPE, device)
    leaves = with_leaves(arguments, ["input"])
    result = case.op(**leaves)
    result.sum().backward()
    expected = gradients(case.op, arguments, {"out": torch.ones_like(result)}, ["input"])
    assert_identical({"input": leaves["input"].grad}, expected)


@each("case", IN_FP32)
def test_second_order_gradients(case, device):
    def of_a_penalty(function, arguments, names):
        arguments = with_leaves(arguments, names)
        leaves = [arguments[name] for name in names]
        # The cube gives a linear op a second derivative too.
        first = torch.autograd.grad(function(**arguments).pow(3).sum(), leaves, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        return dict(zip(names, torch.autograd.grad(penalty, leaves)))

    arguments = case.arguments(SHAPE, device)
    for names in subsets(arguments):
        exact = of_a_penalty(case.formula, in_fp64(arguments), names)
        assert_near(of_a_penalty(case.op, arguments, names), exact)


@each("case", IN_FP32)
@pytest.mark.parametrize("way", ["is_grads_batched", "vmap"])
def test_a_batch_of_gradients(case, way, device):
    arguments = case.arguments(SHAPE, device)
    batch = torch.randn(4, *SHAPE).to(device)
    for names in subsets(arguments):
        if way == "vmap":
            leaves = with_leaves(arguments, names)
            result, inputs = case.op(**leaves), [leaves[name] for name in names]
            of_one = torch.vmap(lambda g, y=result, x=inputs: torch.autograd.grad(y, x, g))
            found = dict(zip(names, of_one(batch)))
        else:
            found = gradients(case.op, arguments, {"out": batch}, names, is_grads_batched=True)
        exact = [
            gradients(case.formula, in_fp64(arguments), {"out": g}, names) for g in batch.double()
        ]
        assert_near(found, {name: torch.stack([one[name] for one in exact]) for name in names})


@each("case", EACH_OP)
def test_a_forward_mode_derivative_is_an_error(case, device):
    arguments = case.arguments(SHAPE, device)
    x = arguments.pop("input")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda input: case.op(input, **arguments), (x,), (x,))


@each("case", EACH_OP)
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_checkpointing(case, reentrant, device):
    def positional(*values):
        return case.op(**dict(zip(leaves, values)))

    arguments = case.arguments(SHAPE, device)
    incoming, leaves = incoming_for(case.op(**arguments)), with_leaves(arguments)
    checkpoint(positional, *leaves.values(), use_reentrant=reentrant).backward(incoming["out"])
    found = {name: leaf.grad for name, leaf in tensors_of(leaves).items()}
    assert_identical(found, gradients(case.op, arguments, incoming))


@each("case", GLUE)
def test_autocast_changes_nothing(case, device):
    arguments = case.arguments(SHAPE, device)
    expected = both_ways(case.op, arguments)
    with torch.autocast(device.type, BF16):
        assert_identical(both_ways(case.op, arguments), expected)
