"""A producer fills the caller's buffers in every format, and can add its residual in place."""

import dataclasses

import torch

import normkern as nk
from ops.support.compare import assert_identical
from ops.support.formats import ALL_FORMATS
from ops.support.marks import each
from ops.support.placement import assert_guards_intact, dirty_quantized, place_all
from ops.support.row_case import ROWS
from ops.support.shapes import KINDS_OF_WIDTH
from ops.support.tensors import map_tensors, tensors_of
from ops.support.writes import placed_calls

from .cases import LAYERNORM_QUANT, PRODUCERS, RMSNORM_QUANT


@each("case", PRODUCERS)
def test_a_producer_fills_the_callers_buffers(case, device):
    for name, format in ALL_FORMATS.items():
        variant = case.but(format=format)
        for width in variant.widths((13, 769, 2880, 41_000)):
            arguments = variant.arguments((3, 1, width), device)
            expected = case.op(**arguments)
            for offset in (0, 1):
                out, buffers = dirty_quantized(expected, offset)
                where = f"{name}, width {width}, offset {offset}"
                assert case.op(**arguments, out=out) is out, where
                assert_identical(out, expected, where)
                assert_guards_intact(buffers, where)


def test_rms_is_optional_in_the_callers_buffers(device):
    arguments = RMSNORM_QUANT.arguments((3, 128), device)
    expected = dataclasses.replace(nk.rmsnorm_quant(**arguments), rms=None)
    out, _ = dirty_quantized(expected)
    assert_identical(nk.rmsnorm_quant(**arguments, out=out), expected)


@each("case", {"rmsnorm": RMSNORM_QUANT.but(residual=ROWS), "layernorm": LAYERNORM_QUANT})
def test_an_inplace_producer_writes_the_sum_and_leaves_the_input(case, device):
    for dense, expected, layout, where in placed_calls(case, device):
        arguments = place_all(dense, layout)
        result = case.op(**arguments, inplace=True)
        assert result.residual is arguments["residual"]
        assert_identical(result, expected, where)
        assert_identical(arguments["input"], dense["input"], where)
        assert_guards_intact(tensors_of(arguments), where)


def test_a_streamed_row_is_not_added_twice_in_place(device, plans):
    for width in KINDS_OF_WIDTH[2:]:
        arguments = LAYERNORM_QUANT.arguments((3, width), device)
        expected = nk.layernorm_quant(**arguments)
        for plan in plans():
            result = nk.layernorm_quant(**map_tensors(torch.clone, arguments), inplace=True)
            assert_identical(result, expected, f"width {width}, {plan}")
