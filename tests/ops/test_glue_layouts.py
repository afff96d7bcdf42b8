"""A row of a rotation, gate or modulation depends on its values alone, wherever it lies."""

import pytest
import torch

from .backward import gradients, incoming_for
from .cases import each, map_tensors, tensors_of
from .compare import assert_identical, assert_same_kind
from .glue import GLUE, SHAPE, both_ways, by_sample, kernel_gradients, samples
from .placement import LAYOUTS, Layout, place


def run(case, arguments, incoming=None):
    return both_ways(case.op, arguments, kernel_gradients(arguments), incoming)


def rows_of(result, index):
    return {name: tensor[index] for name, tensor in result.items()}


@pytest.mark.kernels_ci
@each("case", GLUE)
def test_every_operand_in_one_layout(case, device):
    for width in (26, 128):
        arguments = case.arguments((2, 3, 2, 5, width), device)
        incoming = incoming_for(case.op(**arguments))
        expected = run(case, arguments, incoming)
        for name, layout in LAYOUTS.items():
            placed = [
                map_tensors(lambda t, to=layout: place(t, to), d) for d in (arguments, incoming)
            ]
            assert_identical(run(case, *placed), expected, f"width {width}, {name}")


@each("case", GLUE)
def test_one_operand_in_a_layout_of_its_own(case, device):
    arguments = case.arguments((2, 3, 2, 5, 32), device)
    incoming = incoming_for(case.op(**arguments))
    expected = run(case, arguments, incoming)
    for kind, layout in {**LAYOUTS, "offset-7": Layout(7)}.items():
        for name, tensor in tensors_of(arguments).items():
            found = run(case, {**arguments, name: place(tensor, layout)}, incoming)
            assert_identical(found, expected, f"{name}: {kind}")
        found = run(case, arguments, {"out": place(incoming["out"], layout)})
        assert_identical(found, expected, f"the incoming gradient: {kind}")


@each("case", GLUE)
def test_expanded_operands(case, device):
    arguments = case.arguments(SHAPE, device)
    incoming = incoming_for(case.op(**arguments))
    for name, tensor in {**tensors_of(arguments), **incoming}.items():
        for dim in range(tensor.dim()):
            expanded = tensor.narrow(dim, 0, 1).expand_as(tensor)
            found, expected = (
                run(case, arguments, {name: t})
                if name in incoming
                else run(case, {**arguments, name: t}, incoming)
                for t in (expanded, expanded.contiguous())
            )
            assert_identical(found, expected, f"{name} with stride 0 in dimension {dim}")


@pytest.mark.kernels_ci
@each("case", GLUE)
@pytest.mark.parametrize("shape", [(0, 5, 3, 64), (2, 0, 3, 64)], ids=str)
def test_no_rows_give_empty_results_and_zero_gradients(case, shape, device):
    arguments = case.arguments(shape, device)
    result = case.op(**arguments)
    assert_same_kind(result, case.formula(**arguments))
    out = torch.empty_like(result)
    assert case.op(**arguments, out=out) is out
    zeros = map_tensors(torch.zeros_like, tensors_of(arguments))
    for names in (list(zeros), [name for name in zeros if name not in ("cos", "sin")]):
        found = gradients(case.op, arguments, incoming_for(result), names)
        assert_identical(found, {name: zeros[name] for name in names})


@each("case", GLUE)
def test_the_batch_size_does_not_matter(case, device):
    count = 4096 if device.type == "cuda" else 260
    for heads, width in [(1, 72), (9, 128)]:
        arguments = case.arguments((count, 1, heads, width), device)
        whole = run(case, arguments)
        for chunk in (slice(7, 8), slice(3, 258), slice(count - 256, count)):
            part = run(case, samples(arguments, chunk))
            assert_identical(part, rows_of(whole, chunk), f"width {width}, {chunk}")


@pytest.mark.kernels_ci
@each("case", GLUE)
def test_garbage_rows_do_not_reach_real_ones(case, device):
    real, garbage = slice(1, None, 2), (torch.nan, torch.inf, 6e4, -torch.inf)
    for width in (26, 64, 2304):
        arguments = case.arguments((7, 1, 1, width), device)
        expected = rows_of(run(case, arguments), real)
        for name in by_sample(arguments):
            for sample, value in zip(arguments[name][::2], garbage):
                sample.fill_(value)
        assert_identical(rows_of(run(case, arguments), real), expected, f"width {width}")
