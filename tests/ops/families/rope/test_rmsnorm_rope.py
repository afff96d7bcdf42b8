"""`rmsnorm_rope` equals `rope(rmsnorm())` bit for bit, and has the gradients of those two."""

import functools
import itertools

import pytest
import torch

import normkern as nk
from normkern.ops.rope.fused import MAX_WIDTH
from ops.reference import formulas
from ops.support.backward import both_ways
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.placement import Layout, assert_guards_intact, dirty, place
from ops.support.row_case import PER_HEAD, PER_TOKEN, ROUNDINGS, SHARED, assert_within_bounds
from ops.support.shapes import HEAD_SHAPE, shapes_of_one_pass
from ops.support.tensors import BF16, DTYPES, FP16, FP32, randn

from .cases import (
    ACROSS_HEADS,
    ALL_HEADS,
    PAIRINGS,
    RMSNORM_ROPE,
    ROPE,
    all_pairs,
    half_of_the_pairs,
    tables,
    turning,
)

SPANS = {"per-head": RMSNORM_ROPE, "across-heads": ACROSS_HEADS}
# The last three are too wide for the fused kernels.
HEADS_AND_WIDTHS = (
    *((1, 2), (3, 13), (2, 32), (3, 72), (1, 769), (12, 128), (32, 64), (3, 1001), (40, 128)),
    *((56, 128), (1, 8191), (1, MAX_WIDTH), (64, 128), (1, MAX_WIDTH + 8), (65, 128), (3, 4099)),
)

# The two ops that `rmsnorm_rope` must equal.
unfused = functools.partial(formulas.rmsnorm_rope, steps=(nk.rmsnorm, nk.rope))


def assert_same_as_unfused(arguments, where=""):
    """The result and the input's gradient. The weight's is summed in an order of its own."""
    __tracebackhide__ = True
    found, expected = (both_ways(op, arguments, ["input"]) for op in (nk.rmsnorm_rope, unfused))
    assert_identical(found, expected, where)


@pytest.mark.kernels_ci
@each("case", SPANS)
@each("dtype", DTYPES)
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_every_option_of_the_rotation(pairing, dtype, case, device):
    for rounding, table_dtype, columns, half, width in itertools.product(
        ROUNDINGS, (dtype, BF16 if dtype == FP32 else FP32), (all_pairs, half_of_the_pairs),
        (False, True), (64, 27),
    ):  # fmt: skip
        options = {"pairing": pairing, "rounding": rounding, **turning(columns, half, table_dtype)}
        arguments = case.but(dtype, **options).arguments((2, 5, 3, width), device)
        where = f"{rounding}, width {width}, tables {table_dtype} {arguments['cos'].shape}"
        assert_same_as_unfused(arguments, where)


@each("case", SPANS)
@each("dtype", DTYPES)
def test_every_option_of_the_norm(dtype, case, device):
    own = case.keywords["weight"]
    weights = (None, own, own.of(BF16 if dtype == FP32 else FP32))
    for weight, offset, rounding, (eps, width) in itertools.product(
        weights, (0.0, 1.0), ROUNDINGS, ((1e-6, 64), (0.25, 64), (0, 26))
    ):
        options = {"weight": weight, "weight_offset": offset, "norm_rounding": rounding, "eps": eps}
        arguments = case.but(dtype, **options).arguments((2, 5, 3, width), device)
        assert_same_as_unfused(arguments, str(options))


@each("case", SPANS)
@each("dtype", DTYPES)
def test_every_width_under_every_plan(dtype, case, device, plans):
    for index, (heads, width) in enumerate(HEADS_AND_WIDTHS):
        if case is RMSNORM_ROPE:
            heads, width = 1, heads * width
        options = turning(all_pairs, dtype=(dtype, FP32)[index % 2])
        shape = (min(131, 2**14 // (heads * width) + 2), heads, width)
        arguments = case.but(dtype, pairing=PAIRINGS[index % 3], **options).arguments(shape, device)
        expected = both_ways(unfused, arguments, ["input"])
        for plan in plans() if device.type == "cuda" else ["the CPU has no plans"]:
            found = both_ways(nk.rmsnorm_rope, arguments, ["input"])
            assert_identical(found, expected, f"{shape}, {plan}")


@each("case", SPANS)
@each("dtype", DTYPES)
@pytest.mark.parametrize("names", [["input", "weight"], ["weight"], None], ids=str)
def test_gradients(names, dtype, case, device, plans):
    shapes = [(131, 3, 64), (67, 3, 26), (9, 1, 2056), (3, 1, MAX_WIDTH), (2, 1, MAX_WIDTH + 8)]
    for shape, pairing in zip(shapes, PAIRINGS * 2):
        options = {"pairing": pairing, "rounding": "stepwise", "weight_offset": 1.0}
        arguments = case.but(dtype, **options).arguments(shape, device)
        for plan in plans() if device.type == "cuda" else ["the CPU has no plans"]:
            assert_within_bounds(nk.rmsnorm_rope, arguments, names, f"{shape}, {plan}")


def test_gradients_of_rows_that_all_run_at_once(cuda):
    for shape in shapes_of_one_pass(cuda):
        arguments = RMSNORM_ROPE.arguments(shape, cuda)
        assert_within_bounds(nk.rmsnorm_rope, arguments, ["input", "weight"], str(shape))


@each("weight", {"per-head": PER_HEAD, "per-token": PER_TOKEN.of(FP32)})
def test_a_weight_broadcasts(weight, device):
    arguments = RMSNORM_ROPE.but(weight=weight).arguments(HEAD_SHAPE, device)
    assert_same_as_unfused(arguments)
    assert_within_bounds(nk.rmsnorm_rope, arguments, ["input", "weight"])


@each("weight", {"flat": ALL_HEADS, "by-head": PER_HEAD})
@pytest.mark.parametrize("leading", [(), (1,), (3,), (5, 1), (5, 3), (2, 1, 3), (2, 5, 3)], ids=str)
def test_across_heads_the_tables_broadcast_over_heads_or_not(leading, weight, device):
    operand = SHARED._replace(shape=lambda shape: (*leading, shape[-1]), mean=0.0)
    for width in (64, 26):
        case = ACROSS_HEADS.but(weight=weight, pairing="adjacent", **tables(operand))
        arguments = case.arguments((2, 5, 3, width), device)
        assert_same_as_unfused(arguments, f"width {width}")
        assert_within_bounds(nk.rmsnorm_rope, arguments, where=f"width {width}")


def test_across_heads_the_tables_may_lie_heads_first(device):
    arguments = ACROSS_HEADS.but(FP16, rotary_dim=64).arguments(HEAD_SHAPE, device)
    arguments["cos"], arguments["sin"] = randn((2, 2, 3, 5, 32), FP32, device).transpose(2, 3)
    assert_same_as_unfused(arguments)


@pytest.mark.parametrize("heads", [12, 65])
def test_across_heads_inside_a_packed_qkv(heads, device):
    arguments = ACROSS_HEADS.arguments((2, 3, heads, 128), device)
    qkv = randn((2, 3, 3, heads, 128), BF16, device)
    expected = qkv.clone()
    for part in (0, 1):
        arguments["input"] = qkv[:, :, part]
        assert_same_as_unfused(arguments)
        expected[:, :, part] = unfused(**arguments)
        nk.rmsnorm_rope(**arguments, out=arguments["input"])
    assert_identical(qkv, expected)


@pytest.mark.parametrize("heads", [3, 65])
def test_across_heads_that_are_not_neighbours(heads, device):
    arguments = ACROSS_HEADS.arguments((2, 3, heads, 128), device)
    expected, heads_first = unfused(**arguments), Layout(swapped=(1, 2))
    out = dirty(expected, heads_first)
    assert_identical(nk.rmsnorm_rope(**arguments, out=out), expected)
    x = arguments["input"] = place(arguments["input"], heads_first)
    result = nk.rmsnorm_rope(**arguments)
    assert result.stride() == (-x).stride()
    assert_identical(result, expected)
    assert_identical(nk.rmsnorm_rope(**arguments, out=x), expected)
    assert_guards_intact({"out": out, "input": x})


@each("case", {"rope": ROPE, **SPANS})
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("shape", [(3, 2049, 32, 128), (2, 2**16 + 1, 3, 128)], ids=str)
def test_long_samples_that_share_their_tables(shape, heads_first, case, cuda):
    """The kernels take their rows in turns."""
    arguments = case.arguments(shape, cuda)
    arguments.update({name: arguments[name][:1] for name in ("cos", "sin")})
    if heads_first:
        arguments["input"] = arguments["input"].transpose(1, 2).contiguous().transpose(1, 2)
    found = both_ways(case.op, arguments, ["input"])
    for i, sample in enumerate(arguments["input"].split(1)):
        alone = both_ways(case.op, {**arguments, "input": sample}, ["input"])
        assert_identical({name: whole[i : i + 1] for name, whole in found.items()}, alone)


def test_a_norm_that_overflows_its_dtype_is_rotated_as_it_is_rounded(device):
    arguments = RMSNORM_ROPE.but(FP16, weight=SHARED._replace(mean=4e4)).arguments(
        HEAD_SHAPE, device
    )
    result = nk.rmsnorm_rope(**arguments)
    assert not torch.isfinite(result).all()
    assert_identical(result, unfused(**arguments))
