"""Strides, alignment and empty tensors: any placement gives the bits of the contiguous call."""

import pytest
import torch

import normkern as nk

from .backward import gradients, incoming_for
from .cases import (
    ALL_FORMATS,
    BF16,
    BROADCASTS,
    DIFFERENTIABLE,
    FP32,
    KINDS_OF_WIDTH,
    OPS,
    PER_HEAD,
    PRODUCERS,
    RMSNORM_QUANT,
    VARIANTS,
    each,
    map_tensors,
    randn,
    tensors_of,
)
from .compare import assert_identical, assert_same_kind, named
from .placement import LAYOUTS, Layout, place

CASES = {
    **OPS,
    **BROADCASTS,
    "rmsnorm-fp32": VARIANTS["rmsnorm-fp32"],
    "add_rmsnorm-fp32-residual": VARIANTS["add_rmsnorm-fp32-residual"],
    "rmsnorm_quant-per-head": RMSNORM_QUANT.but(weight=PER_HEAD),
}
LEADING = (2, 3, 2, 5)


@pytest.mark.kernels_ci
@each("case", CASES)
def test_every_operand_in_one_layout(case, device):
    for width in case.widths((13, 128, 1152)):
        arguments = case.arguments((*LEADING, width), device)
        expected = case.op(**arguments)
        for name, layout in LAYOUTS.items():
            result = case.op(**map_tensors(lambda t, layout=layout: place(t, layout), arguments))
            assert_identical(result, expected, f"width {width}, {name}")
            for field, tensor in named(result).items():
                assert tensor.stride() == named(expected)[field].stride(), f"{field}, {name}"


@each("case", CASES)
def test_each_operand_in_a_layout_of_its_own(case, device):
    arguments = case.arguments((*LEADING, 256), device)
    expected = case.op(**arguments)
    names = list(LAYOUTS)
    for shift in range(len(names)):
        chosen = dict(zip(tensors_of(arguments), (names[shift:] + names)[::2]))
        placed = {name: place(arguments[name], LAYOUTS[chosen[name]]) for name in chosen}
        assert_identical(case.op(**{**arguments, **placed}), expected, str(chosen))


@each("case", CASES)
def test_one_misaligned_operand(case, device):
    for width in KINDS_OF_WIDTH:
        arguments = case.arguments((2, 1, width), device)
        expected = case.op(**arguments)
        for name, tensor in tensors_of(arguments).items():
            for offset in (1, 4):
                result = case.op(**{**arguments, name: place(tensor, Layout(offset))})
                assert_identical(result, expected, f"width {width}, {name} at offset {offset}")


@each("case", OPS)
def test_wide_strided_rows(case, device, plans):
    for width in KINDS_OF_WIDTH[2:]:
        arguments = case.arguments((2, 2, width), device)
        expected = case.op(**arguments)
        placed = map_tensors(lambda t: place(t, Layout(gaps=(0, 8, 24))), arguments)
        for plan in plans():
            assert_identical(case.op(**placed), expected, f"width {width}, {plan}")


@each("case", OPS)
def test_expanded_operands(case, device):
    arguments = case.arguments((3, 4, 128), device)
    for name, tensor in tensors_of(arguments).items():
        for dim in range(tensor.dim()):
            expanded = tensor.narrow(dim, 0, 1).expand_as(tensor)
            assert_identical(
                case.op(**{**arguments, name: expanded}),
                case.op(**{**arguments, name: expanded.contiguous()}),
                f"{name} with stride 0 in dimension {dim}",
            )


@pytest.mark.kernels_ci
@pytest.mark.parametrize("transposed", [False, True], ids=["tokens-first", "heads-first"])
def test_q_is_normalised_inside_qkv(transposed, device):
    qkv, weight = randn((7, 4096), BF16, device), randn((128,), BF16, device)
    original = qkv.clone()
    q = qkv[:, :2048].view(7, 16, 128)
    q = q.transpose(0, 1) if transposed else q
    expected = nk.rmsnorm(q.contiguous(), weight)
    assert_identical(nk.rmsnorm(q, weight), expected)
    nk.inplace_rms_norm(q, weight, 1e-6)
    assert_identical({"q": q, "kv": qkv[:, 2048:]}, {"q": expected, "kv": original[:, 2048:]})


@pytest.mark.parametrize("op", [nk.rmsnorm, nk.layernorm])
def test_parameters_broadcast_over_any_leading_dimensions(op, device):
    x = randn((*LEADING, 72), BF16, device)
    shapes = [(1,), (5,), (2, 1), (3, 1, 5), (2, 1, 2, 1), (1, 3, 1, 5), (1, 1, 1, 1), LEADING]
    for of_weight, of_bias in zip(shapes, shapes[3:] + shapes):
        weight, bias = randn((*of_weight, 72), BF16, device), randn((*of_bias, 72), FP32, device)
        assert_identical(
            op(x, weight, bias=bias),
            op(x, weight.expand_as(x).contiguous(), bias=bias.expand_as(x).contiguous()),
            f"weight {of_weight}, bias {of_bias}",
        )


def test_modulation_reads_chunks_of_one_tensor(device):
    x = randn((3, 17, 1152), BF16, device)
    shift, scale, *_ = randn((3, 6 * 1152), BF16, device).chunk(6, dim=1)
    result = nk.layernorm(x, scale[:, None], shift[:, None], weight_offset=1.0)
    samples = [nk.layernorm(*sample, weight_offset=1.0) for sample in zip(x, scale, shift)]
    assert_identical(result, torch.stack(samples))


@pytest.mark.kernels_ci
@each("case", {**DIFFERENTIABLE, **BROADCASTS})
@pytest.mark.parametrize("shape", [(0, 4096), (2, 0, 4096)], ids=str)
def test_no_rows_give_empty_results_and_zero_gradients(case, shape, device):
    arguments = case.arguments(shape, device)
    result = case.op(**arguments)
    assert_same_kind(result, case.formula(**arguments))
    zeros = {name: torch.zeros_like(tensor) for name, tensor in tensors_of(arguments).items()}
    assert_identical(gradients(case.op, arguments, incoming_for(result)), zeros)


@each("case", PRODUCERS)
def test_no_rows_quantise_to_nothing(case, device):
    for name, format in ALL_FORMATS.items():
        for shape in [(0, 4096), (2, 0, 4096)]:
            values = case.op(**case.but(format=format).arguments(shape, device)).dequantize()
            assert (values.numel(), values.shape[-1]) == (0, 4096), f"{name}, {shape}"
