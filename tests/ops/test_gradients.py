"""The values of gradients, for every tensor argument, against fp64 autograd."""

import pytest
import torch

from .backward import expected_gradients, gradients, incoming_for
from .cases import (
    ADD_LAYERNORM,
    ADD_RMSNORM,
    BROADCASTS,
    DIFFERENTIABLE,
    FP32,
    GATED_RMSNORM,
    KINDS_OF_WIDTH,
    LAYERNORM,
    PER_SAMPLE,
    RMSNORM,
    ROWS,
    VARIANTS,
    WIDTHS,
    each,
    map_tensors,
    shape_for,
    shapes_of_one_pass,
    tensors_of,
)
from .compare import assert_accurate, assert_identical, named
from .formulas import in_fp64
from .placement import LAYOUTS, Layout, place

RESIDUAL_FORMS = {
    "rmsnorm": ADD_RMSNORM,
    "fp32-residual": ADD_RMSNORM.but(residual=ROWS.of(FP32)),
    "layernorm-scaled": ADD_LAYERNORM.but(input_scale=PER_SAMPLE),
}
# Plain calls take every width, and the other variants one of each kind, whole and ragged.
FEWER_WIDTHS = (13, 72, 769, 4096, 8191, 16_384, 41_088, 70_001, 262_152)


def prepare(case, shape, device):
    arguments = case.arguments(shape, device)
    return arguments, incoming_for(case.op(**arguments))


def assert_right_gradients(case, arguments, incoming, where="", names=None):
    __tracebackhide__ = True
    found = gradients(case.op, arguments, incoming, names)
    assert_accurate(found, *expected_gradients(case.formula, arguments, incoming, names), where)


def of_rows(case, found):
    """Without the sums over rows, whose order follows the launch."""
    return {name: found[name] for name in case.row_operands()}


@pytest.mark.parametrize("name", VARIANTS)
def test_gradients_are_accurate_under_every_plan(name, device, plans):
    case = VARIANTS[name]
    thorough = name in DIFFERENTIABLE or name == "add_rmsnorm-fp32"
    for width in WIDTHS[1:] if thorough else FEWER_WIDTHS:
        arguments, incoming = prepare(case, shape_for(width), device)
        results = {plan: gradients(case.op, arguments, incoming) for plan in plans()}
        eager, exact = expected_gradients(case.formula, arguments, incoming)
        default = of_rows(case, results["default plan"])
        for plan, found in results.items():
            assert_accurate(found, eager, exact, f"width {width}, {plan}")
            assert_identical(of_rows(case, found), default, f"width {width}, {plan}")


@each("case", {"layernorm": LAYERNORM, "fp32": ADD_RMSNORM.but(FP32), "gated": GATED_RMSNORM})
def test_rows_that_all_run_at_once(case, cuda):
    for shape in shapes_of_one_pass(cuda):
        assert_right_gradients(case, *prepare(case, shape, cuda), str(shape))


@each("case", {"rmsnorm": RMSNORM, "add_rmsnorm": ADD_RMSNORM, "gated_rmsnorm": GATED_RMSNORM})
def test_width_one(case, device):
    # Under a small eps this gradient is a difference of equal terms, and any answer is noise.
    assert_right_gradients(case, *prepare(case.but(eps=1.0), (999, 1), device))


def test_layernorm_with_a_large_mean(device):
    case = LAYERNORM.but(FP32, input=ROWS._replace(mean=1450.0, spread=0.5))
    for width in (769, *KINDS_OF_WIDTH[:3]):
        assert_right_gradients(case, *prepare(case, (16, width), device), f"width {width}")


@pytest.mark.kernels_ci
@each("case", VARIANTS)
def test_each_argument_alone(case, device):
    for width in (72, 4096):
        arguments, incoming = prepare(case, (2, 9, width), device)
        for name in tensors_of(arguments):
            # Parameters of the norm have no path to the sum.
            on_norm = {"out": incoming["out"]}
            assert_right_gradients(case, arguments, on_norm, f"width {width}", [name])


@each("case", RESIDUAL_FORMS)
@pytest.mark.parametrize("loss_on", [("out",), ("summed",), ("out", "summed")], ids="+".join)
def test_a_loss_on_the_norm_the_sum_or_both(case, loss_on, device):
    for shape in [(3, 5, 2880), (2, 32_771, 16)]:
        arguments, incoming = prepare(case, shape, device)
        incoming = {name: incoming[name] for name in loss_on}
        assert_right_gradients(case, arguments, incoming, f"shape {shape}")


@each("case", {"layernorm": LAYERNORM.but(FP32), "gated_rmsnorm": GATED_RMSNORM})
def test_gradients_repeat_bit_for_bit(case, device):
    rows = 4099 if device.type == "cuda" else 37
    for width in (72, 4096):
        arguments, incoming = prepare(case, (rows, width), device)
        first = gradients(case.op, arguments, incoming)
        assert_accurate(first, *expected_gradients(case.formula, arguments, incoming))
        for _ in range(3):
            assert_identical(gradients(case.op, arguments, incoming), first, f"width {width}")


@each("case", {**DIFFERENTIABLE, **BROADCASTS})
def test_operands_and_incoming_gradients_in_every_layout(case, device):
    for width in (13, 136):
        arguments, incoming = prepare(case, (2, 3, 2, 5, width), device)
        dense = gradients(case.op, arguments, incoming)
        eager, exact = expected_gradients(case.formula, arguments, incoming)
        layouts = list(LAYOUTS)
        for ours, theirs in zip(layouts, layouts[1:] + layouts):
            found = gradients(
                case.op,
                map_tensors(lambda t, name=ours: place(t, LAYOUTS[name]), arguments),
                map_tensors(lambda t, name=theirs: place(t, LAYOUTS[name]), incoming),
            )
            where = f"width {width}, operands {ours}, incoming {theirs}"
            assert_accurate(found, eager, exact, where)
            assert_identical(of_rows(case, found), of_rows(case, dense), where)


@each("case", DIFFERENTIABLE)
def test_one_misaligned_tensor(case, device):
    for width, offset in zip(KINDS_OF_WIDTH, (1, 4, 1, 4)):
        arguments, incoming = prepare(case, (2, width), device)
        expected = of_rows(case, gradients(case.op, arguments, incoming))
        for group in (arguments, incoming):
            for name, tensor in tensors_of(group).items():
                group[name] = place(tensor, Layout(offset))
                found = of_rows(case, gradients(case.op, arguments, incoming))
                assert_identical(found, expected, f"width {width}, {name} at offset {offset}")
                group[name] = tensor


@pytest.mark.kernels_ci
@each("case", DIFFERENTIABLE)
def test_incoming_gradients_with_stride_zero(case, device):
    arguments, incoming = prepare(case, (33, 264), device)
    for why, index in {"sum()": (0, 0), "sum(0)": 0, "sum(1)": (..., slice(1))}.items():
        expanded = {name: t[index].expand_as(t) for name, t in incoming.items()}
        assert_right_gradients(case, arguments, expanded, why)


def second_derivatives(function, arguments, incoming, direction):
    """The gradients of the gradients along `direction`, also with respect to `incoming`."""
    names = list(tensors_of(arguments))

    def first_derivatives(**tensors):
        result = named(function(**{name: tensors[name] for name in arguments}))
        found = torch.autograd.grad(
            [result[name] for name in incoming],
            [tensors[name] for name in names],
            [tensors[name] for name in incoming],
            create_graph=True,
        )
        return dict(zip(names, found))

    return gradients(first_derivatives, {**arguments, **incoming}, direction)


@each("case", VARIANTS)
def test_second_derivatives(case, device):
    arguments, incoming = prepare(case, (3, 7, 264), device)
    problem = arguments, incoming, incoming_for(tensors_of(arguments))
    assert_accurate(
        second_derivatives(case.op, *problem),
        second_derivatives(case.formula, *problem),
        second_derivatives(case.formula, *map(in_fp64, problem)),
    )
