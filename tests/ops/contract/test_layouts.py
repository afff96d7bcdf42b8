"""Strides, alignment and empty tensors: any placement gives the bits of the contiguous call."""

import itertools

import pytest
import torch

from ops.registry import EACH_KERNEL, EACH_OP, differentiable, having
from ops.support.backward import both_ways, gradients, incoming_for, stable_part, with_incoming
from ops.support.case import Promise, distinct
from ops.support.compare import assert_identical, assert_same_kind, named
from ops.support.marks import each
from ops.support.placement import LAYOUTS, Layout, place, place_all
from ops.support.tensors import floats_of, map_tensors, tensors_of

CASES = having(Promise.SAME_BITS_IN_ANY_LAYOUT, EACH_KERNEL)


def run(case, arguments, incoming):
    return both_ways(case.op, arguments, case.stable_gradients(), incoming)


def run_replacing(case, arguments, incoming, name, tensor):
    """`name` is that of an argument, or of the result that an incoming gradient belongs to."""
    if name in incoming:
        return run(case, arguments, {**incoming, name: tensor})
    return run(case, {**arguments, name: tensor}, incoming)


@pytest.mark.kernels_ci
@each("case", CASES)
def test_every_operand_in_one_layout(case, device):
    for shape in case.shapes.strided:
        arguments, incoming = with_incoming(case, shape, device)
        expected, results = run(case, arguments, incoming), named(case.op(**arguments))
        for name, layout in LAYOUTS.items():
            found = run(case, place_all(arguments, layout), place_all(incoming, layout))
            assert_identical(found, expected, f"{shape}, {name}")
            if Promise.SAME_STRIDES_IN_ANY_LAYOUT not in case.exemptions:
                for field, tensor in results.items():
                    assert found[field].stride() == tensor.stride(), f"{field}, {name}"


@each("case", CASES)
def test_each_operand_in_a_layout_of_its_own(case, device):
    arguments, incoming = with_incoming(case, case.shapes.strided[-1], device)
    expected = run(case, arguments, incoming)
    names = list(LAYOUTS)
    for shift in range(len(names)):
        chosen = dict(zip(tensors_of(arguments), (names[shift:] + names)[::2]))
        placed = {name: place(arguments[name], LAYOUTS[chosen[name]]) for name in chosen}
        assert_identical(run(case, {**arguments, **placed}, incoming), expected, str(chosen))
    # And one of them alone, while the rest are dense.
    for kind, layout in {**LAYOUTS, "offset-7": Layout(7)}.items():
        for name, tensor in {**tensors_of(arguments), **incoming}.items():
            found = run_replacing(case, arguments, incoming, name, place(tensor, layout))
            assert_identical(found, expected, f"{name}: {kind}")


@each("case", CASES)
def test_one_misaligned_operand(case, device):
    for shape in case.shapes.launches:
        arguments = case.arguments(shape, device)
        expected = case.op(**arguments)
        for name, tensor in tensors_of(arguments).items():
            for offset in (1, 4):
                result = case.op(**{**arguments, name: place(tensor, Layout(offset))})
                assert_identical(result, expected, f"{shape}, {name} at offset {offset}")


@each("case", having(Promise.SAME_BITS_IN_ANY_LAYOUT, differentiable(EACH_OP)))
def test_one_misaligned_tensor_in_the_backward_pass(case, device):
    for shape, offset in zip(case.shapes.launches, itertools.cycle((1, 4))):
        arguments, incoming = with_incoming(case, shape, device)
        expected = stable_part(case, gradients(case.op, arguments, incoming))
        for group in (arguments, incoming):
            for name, tensor in tensors_of(group).items():
                group[name] = place(tensor, Layout(offset))
                found = stable_part(case, gradients(case.op, arguments, incoming))
                assert_identical(found, expected, f"{shape}, {name} at offset {offset}")
                group[name] = tensor


@each("case", having(Promise.SAME_BITS_IN_ANY_LAYOUT, EACH_OP))
def test_wide_strided_rows(case, device, plans):
    for shape in case.shapes.wide:
        arguments = case.arguments(shape, device)
        expected, placed = case.op(**arguments), place_all(arguments, Layout(gaps=(0, 8, 24)))
        for plan in plans():
            assert_identical(case.op(**placed), expected, f"{shape}, {plan}")


@each("case", CASES)
def test_expanded_operands(case, device):
    arguments, incoming = with_incoming(case, case.shapes.small, device)
    for name, tensor in {**tensors_of(arguments), **incoming}.items():
        # The gradient of a sum has stride 0 in every dimension.
        parts = [tensor.flatten()[0], *(tensor.narrow(dim, 0, 1) for dim in range(tensor.dim()))]
        for expanded in (part.expand_as(tensor) for part in parts):
            found, expected = (
                run_replacing(case, arguments, incoming, name, given)
                for given in (expanded, expanded.contiguous())
            )
            assert_identical(found, expected, f"{name} with strides {expanded.stride()}")


@pytest.mark.kernels_ci
@each("case", differentiable(EACH_KERNEL))
def test_no_rows_give_empty_results_and_zero_gradients(case, device):
    for shape in case.shapes.empty:
        arguments = case.arguments(shape, device)
        result = case.op(**arguments)
        # PyTorch's own GroupNorm refuses an image without pixels, so the formula gets a full one.
        like = named(case.formula(**case.arguments([size or 1 for size in shape], device)))
        assert_same_kind(result, {n: t.new_empty(shape) for n, t in like.items()}, f"{shape}")
        if "buffer" in case.targets():
            assert case.op(**arguments, out=result) is result
        zeros = map_tensors(torch.zeros_like, floats_of(arguments))
        for names in distinct(zeros, case.trained(arguments)):
            found = gradients(case.op, arguments, incoming_for(result), names)
            assert_identical(found, {name: zeros[name] for name in names}, f"{shape}")
