"""`modulate` and `scaled_add` give the bits of diffusers' expressions."""

import itertools

import pytest
import torch

import normkern as nk
from normkern.ops.modulation import gradients as modulation_gradients
from ops.reference import formulas
from ops.support.backward import both_ways, gradients, incoming_for, with_leaves
from ops.support.case import samples
from ops.support.compare import assert_identical, differences
from ops.support.marks import each
from ops.support.placement import LAYOUTS, place
from ops.support.probes import count_launches
from ops.support.row_case import (
    PER_SAMPLE,
    PER_TOKEN,
    ROUNDINGS,
    ROWS,
    SHARED,
    Operand,
    assert_within_bounds,
)
from ops.support.tensors import BF16, DTYPES, FP16, FP32, map_tensors, randn, tensors_of
from ops.support.tracing import compile_whole

from .cases import MODULATE, SCALED_ADD

CASES = {
    "modulate": MODULATE.but(scale=PER_SAMPLE, shift=PER_SAMPLE),
    "scaled_add": SCALED_ADD.but(input_scale=PER_SAMPLE),
}
PER_POSITION = Operand(lambda shape: shape[1:])
BROADCASTS = (SHARED, PER_SAMPLE, PER_POSITION, PER_TOKEN)


def parameter_dtypes(dtype):
    return (FP32, BF16, FP16) if dtype == FP32 else (dtype, FP32)


def mixtures(dtype):
    """Each op with each mixture of dtypes that it takes."""
    for scale in map(PER_SAMPLE.of, parameter_dtypes(dtype)):
        for shift in (None, *map(PER_SAMPLE.of, parameter_dtypes(dtype))):
            yield MODULATE.but(dtype, scale=scale, shift=shift)
        for residual in map(ROWS.of, dict.fromkeys((dtype, FP32))):
            yield SCALED_ADD.but(dtype, residual=residual, input_scale=scale)


def describe(arguments):
    return str(map_tensors(lambda t: (t.dtype, *t.shape), arguments))


@pytest.mark.kernels_ci
@each("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_mixture_of_dtypes(rounding, dtype, device):
    for case, width in itertools.product(mixtures(dtype), (128, 37)):
        arguments = case.but(rounding=rounding).arguments((3, 35, width), device)
        result = case.op(**arguments)
        assert_identical(result, case.formula(**arguments), describe(arguments))
        assert_identical(case.op(**arguments, out=torch.zeros_like(result)), result)
        assert_within_bounds(case.op, arguments, where=describe(arguments))


@each("case", CASES)
def test_the_roundings_differ(case, device):
    arguments = case.arguments((3, 35, 128), device)
    once, stepwise = (case.op(**arguments, rounding=rounding) for rounding in ROUNDINGS)
    assert_identical(case.op(**arguments), once)
    assert differences(once, stepwise).float().mean() > 0.1


def test_one_is_added_to_the_scale_in_fp32(device):
    x, scale = torch.full((2,), 255.0), torch.tensor([0.0035, -0.0019])
    result = nk.modulate(x.to(device, BF16), scale.to(device, BF16), -x.to(device, BF16))
    assert_identical(result, (255 * scale.to(BF16).double()).to(BF16))


@each("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_special_values(dtype, rounding, device):
    limits = torch.finfo(dtype)
    values = [0.0, -0.0, -1.0, 0.75, limits.max, limits.tiny / 4, torch.inf, torch.nan]
    a, b, c = torch.cartesian_prod(*[torch.tensor(values)] * 3).to(device, dtype).T.contiguous()
    for name, tensors in [("modulate", (a, b)), ("modulate", (a, b, c)), ("scaled_add", (a, b, c))]:
        found, expected = (getattr(of, name)(*tensors, rounding=rounding) for of in (nk, formulas))
        assert_identical(found, expected, f"{name} of {len(tensors)} tensors")


@each("case", CASES)
def test_every_width_under_every_plan(case, device, plans):
    widths = (1, 8, 13, 72, 769, 1536, 2880, 3584, 8191, 8192, 40_008, 70_001)
    for index, width in enumerate(widths):
        shape = (2, min(67, 2**13 // width + 2), width)
        arguments = case.but((BF16, FP16, FP32)[index % 3]).arguments(shape, device)
        assert_within_bounds(case.op, arguments, where=f"width {width}")
        expected = {**both_ways(case.op, arguments), "out": case.formula(**arguments)}
        for plan in plans():
            assert_identical(both_ways(case.op, arguments), expected, f"width {width}, {plan}")


@each("case", CASES)
@each("dtype", DTYPES)
@each("elements_at_once", {"short stripes": 2**19, "long stripes": 1})
def test_the_gradients_sum_any_number_of_tokens(elements_at_once, dtype, case, device, monkeypatch):
    # The kernel takes a few tokens at a time, from stripes of up to 128.
    monkeypatch.setattr(modulation_gradients, "_ELEMENTS_AT_ONCE", elements_at_once)
    for tokens, width in itertools.product((1, 2, 3, 5, 31, 32, 33, 65, 130, 257), (24, 13)):
        arguments = case.but(dtype).arguments((3, tokens, width), device)
        assert_within_bounds(case.op, arguments, where=f"{tokens} tokens of width {width}")


@pytest.mark.parametrize(
    ("tokens", "width", "length"), [(552_337, 81, 32), (4136, 1273, 10), (43_352, 1032, 128)]
)
def test_odd_widths_are_summed_in_shorter_stripes(tokens, width, length):
    """Stripes of 128 took the first of these behind PyTorch on an H100."""
    assert modulation_gradients._stripe_length(tokens * width, tokens, width) == length


@pytest.mark.parametrize("shape", [(3, 35, 24), (1, 1, 24), (2, 3, 35, 13)], ids=str)
def test_the_parameters_broadcast_each_in_its_own_way(shape, device):
    cases = [MODULATE.but(scale=a, shift=b) for a, b in itertools.product(BROADCASTS, repeat=2)]
    for case in [*cases, *(SCALED_ADD.but(input_scale=scale) for scale in BROADCASTS)]:
        arguments = case.arguments(shape, device)
        assert_identical(case.op(**arguments), case.formula(**arguments), describe(arguments))
        for names in (None, *([name] for name in tensors_of(arguments))):
            assert_within_bounds(case.op, arguments, names, describe(arguments))


@pytest.mark.parametrize("shape", [(24,), (35, 24)], ids=str)
def test_takes_rows_without_samples(shape, device):
    for case in (MODULATE.but(scale=SHARED, shift=SHARED), SCALED_ADD.but(input_scale=SHARED)):
        assert_within_bounds(case.op, case.arguments(shape, device))


@each("case", CASES)
def test_a_samples_gradients_depend_on_neither_the_batch_nor_the_layout(case, device):
    arguments = case.but(FP32).arguments((5, 131, 64), device)
    whole = both_ways(case.op, arguments)
    alone = both_ways(case.op, samples(arguments, slice(3, 4)))
    assert_identical(alone, {name: tensor[3:4] for name, tensor in whole.items()})
    for name, layout in LAYOUTS.items():
        placed = map_tensors(lambda t, layout=layout: place(t, layout), arguments)
        assert_identical(both_ways(case.op, placed), whole, name)


@pytest.mark.parametrize("tokens", [1, 17], ids=["per-sample", "per-token"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_parameters_are_chunks_of_one_tensor(dtype, tokens, device):
    def block(ops, input, table):
        shift, scale, gate, *_ = table.unbind(2)
        return ops.scaled_add(ops.modulate(input, scale, shift), input, gate)

    x, table = randn((3, 17, 1152), BF16, device), randn((3, tokens, 6, 1152), dtype, device)
    assert_identical(block(nk, x, table), block(formulas, x, table))


def test_an_fp32_residual_takes_the_sum_in_place(device):
    arguments = CASES["scaled_add"].but(residual=ROWS.of(FP32)).arguments((3, 17, 72), device)
    expected = formulas.scaled_add(**arguments)
    with pytest.raises(ValueError, match=r"\bout\b.*dtype"):
        nk.scaled_add(**arguments, out=arguments["input"])
    assert_identical(nk.scaled_add(**arguments, out=arguments["residual"]), expected)


@each("case", CASES)
def test_one_compiled_graph_serves_any_number_of_tokens(case, device):
    compiled = compile_whole(case.op, dynamic=True)
    for tokens, stance in [(77, "default"), (200, "fail_on_recompile"), (96, "fail_on_recompile")]:
        arguments = case.arguments((2, tokens, 64), device)
        with torch.compiler.set_stance(stance):
            found = both_ways(compiled, with_leaves(arguments))
        assert_identical(found, both_ways(case.op, arguments), f"{tokens} tokens")


@each("case", CASES)
def test_the_inputs_gradient_is_one_launch_for_a_scale_of_each_sample(case, cuda):
    arguments = case.arguments((2, 35, 3072), cuda)
    incoming = incoming_for(case.op(**arguments))
    assert count_launches(lambda: gradients(case.op, arguments, incoming, ["input"])) == 2
