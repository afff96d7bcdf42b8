"""A row's result depends on its values alone: not on the batch, its neighbours or its address."""

import pytest
import torch

from .backward import gradients, incoming_for
from .cases import DIFFERENTIABLE, FORMATS, FP32, KINDS_OF_WIDTH, OPS, QUANTIZE, each, map_tensors
from .compare import assert_identical, bits, named
from .placement import Layout, place

# An fp32 result shows a changed summation order that a 16-bit one would mostly round away.
IN_FP32 = {f"{name}-fp32": case.but(FP32) for name, case in DIFFERENTIABLE.items()}
CASES = {**OPS, **IN_FP32}


def rows_of(result, index):
    return {name: bits(tensor)[index] for name, tensor in named(result).items()}


@each("case", CASES)
def test_the_batch_size_does_not_matter(case, device):
    for rows, width in [(4096, 72), (4096 if device.type == "cuda" else 260, 2880)]:
        (width,) = case.widths([width])
        arguments = case.arguments((rows, width), device)
        whole = case.op(**arguments)
        for size in (1, 255, 256):
            for chunk in (slice(0, size), slice(3, 3 + size), slice(rows - size, rows)):
                part = case.op(**case.on_rows(arguments, chunk))
                assert_identical(rows_of(part, ...), rows_of(whole, chunk), f"{width}, {chunk}")


@each("case", IN_FP32)
def test_the_batch_size_does_not_reach_the_gradients_of_rows(case, device):
    for width in (72, 2880):
        arguments = case.arguments((300, width), device)
        incoming, names = incoming_for(case.op(**arguments)), case.row_operands()
        whole = gradients(case.op, arguments, incoming, names)
        for chunk in (slice(7, 8), slice(45, 300)):
            chunk_incoming = map_tensors(lambda t, chunk=chunk: t[chunk], incoming)
            part = gradients(case.op, case.on_rows(arguments, chunk), chunk_incoming, names)
            assert_identical(rows_of(part, ...), rows_of(whole, chunk), f"{width}, {chunk}")


@each("case", CASES)
def test_the_address_does_not_matter(case, device):
    for width in case.widths((72, 769, 4096, 40_001)):
        arguments = case.arguments((1, width), device)
        expected = case.op(**arguments)
        for offset in range(8):
            placed = map_tensors(lambda t, offset=offset: place(t, Layout(offset)), arguments)
            assert_identical(case.op(**placed), expected, f"width {width}, offset {offset}")


@pytest.mark.kernels_ci
@each(
    "case",
    {
        **OPS,
        **{name: QUANTIZE.but(format=f) for name, f in FORMATS.items() if "static" not in name},
    },
)
def test_garbage_rows_do_not_reach_real_ones(case, device):
    real = slice(1, None, 2)
    for width in case.widths((13, 64, *KINDS_OF_WIDTH[:3])):
        arguments = case.arguments((7, width), device)
        expected = rows_of(case.op(**arguments), real)
        for name in case.row_operands():
            largest = torch.finfo(case.dtype).max
            for row, garbage in zip((0, 2, 4, 6), (torch.nan, torch.inf, largest, -torch.inf)):
                arguments[name][row].fill_(garbage)
        assert_identical(rows_of(case.op(**arguments), real), expected, f"width {width}")
