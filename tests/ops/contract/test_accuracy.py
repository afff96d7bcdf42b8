"""Results and gradients against fp64, at every width and under every plan."""

import pytest

from ops.registry import (
    EACH_KERNEL,
    EACH_OP,
    EACH_OPTION,
    differentiable,
    having,
    sharing_parameters,
)
from ops.support.backward import (
    assert_accurate_gradients,
    expected_gradients,
    gradients,
    stable_part,
    with_incoming,
)
from ops.support.case import Promise
from ops.support.compare import assert_accurate, assert_follows, assert_identical, named
from ops.support.marks import each
from ops.support.placement import LAYOUTS, place_all


def as_eager(cases):
    return having(Promise.ACCURATE_AS_EAGER, differentiable(cases))


@each("case", as_eager(EACH_OPTION))
def test_results_are_accurate_and_the_same_under_every_plan(case, device, plans):
    for shape in case.shapes.forward_sweep:
        arguments = case.arguments(shape, device)
        results = {plan: case.op(**arguments) for plan in plans()}
        default = results.pop("default plan")
        assert_follows(case.formula, arguments, default, f"{shape}")
        for plan, result in results.items():
            assert_identical(result, default, f"{shape}, {plan}")


@pytest.mark.kernels_ci
@each("case", sharing_parameters(as_eager(EACH_OP)))
def test_takes_any_rank(case, device):
    for leading in [(), (1,), (33,), (2, 1, 3), (2, 3, 1, 2, 2, 3)]:
        arguments = case.arguments((*leading, 4096), device)
        result = case.op(**arguments)
        assert_follows(case.formula, arguments, result, f"leading shape {leading}")
        assert all(tensor.is_contiguous() for tensor in named(result).values())


@each("case", as_eager(EACH_OPTION))
def test_gradients_are_accurate_under_every_plan(case, device, plans):
    for shape in case.shapes.backward_sweep:
        arguments, incoming = with_incoming(case, shape, device)
        results = {plan: gradients(case.op, arguments, incoming) for plan in plans()}
        eager, exact = expected_gradients(case.formula, arguments, incoming)
        default = stable_part(case, results["default plan"])
        for plan, found in results.items():
            assert_accurate(found, eager, exact, f"{shape}, {plan}")
            assert_identical(stable_part(case, found), default, f"{shape}, {plan}")


@pytest.mark.kernels_ci
@each("case", as_eager(EACH_OPTION))
def test_each_subset_of_the_gradients_is_accurate(case, device):
    for shape in case.shapes.long_sums:
        arguments, incoming = with_incoming(case, shape, device)
        on_result = {"out": incoming["out"]}  # Parameters of a norm have no path to its sum.
        for names in case.subsets(arguments):
            assert_accurate_gradients(case, arguments, on_result, f"{shape}, {names}", names)


@each("case", differentiable(EACH_KERNEL))
def test_each_element_of_each_subset_of_the_gradients_is_within_its_bounds(case, device):
    arguments = case.arguments(case.shapes.strided[0], device)
    for names in case.subsets(arguments):
        case.assert_within_bounds(arguments, names, str(names))


@each("case", as_eager(EACH_KERNEL))
def test_gradients_with_operands_and_incoming_ones_in_different_layouts(case, device):
    for shape in case.shapes.strided[:2]:
        arguments, incoming = with_incoming(case, shape, device)
        dense = gradients(case.op, arguments, incoming)
        eager, exact = expected_gradients(case.formula, arguments, incoming)
        layouts = list(LAYOUTS)
        for ours, theirs in zip(layouts, layouts[1:] + layouts):
            found = gradients(
                case.op, place_all(arguments, LAYOUTS[ours]), place_all(incoming, LAYOUTS[theirs])
            )
            where = f"{shape}, operands {ours}, incoming {theirs}"
            assert_accurate(found, eager, exact, where)
            assert_identical(stable_part(case, found), stable_part(case, dense), where)


@pytest.mark.kernels_ci
@each("case", as_eager(EACH_OP))
def test_incoming_gradients_with_stride_zero(case, device):
    arguments, incoming = with_incoming(case, case.shapes.small, device)
    rank = incoming["out"].dim()
    for why, index in {"sum()": (0,) * rank, "sum(0)": 0, "sum(-1)": (..., slice(1))}.items():
        expanded = {name: t[index].expand_as(t) for name, t in incoming.items()}
        assert_accurate_gradients(case, arguments, expanded, why)
