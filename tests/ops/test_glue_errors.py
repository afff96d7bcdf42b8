"""A bad rotation, gate or modulation raises a ValueError that names the argument, and no more."""

import math
import re

import pytest
import torch

import normkern as nk
from normkern.ops.activation import operators as activation
from normkern.ops.modulation.fused import modulated_norm
from normkern.ops.norm.options import NormOptions
from normkern.ops.rope import fused, operators

from .backward import with_leaves
from .cases import BF16, FP16, FP32, Case, each, tensors_of
from .compare import assert_identical
from .glue import (
    ACROSS_HEADS,
    ACT_AND_MUL,
    GATES,
    MODULATIONS,
    RMSNORM_ROPE,
    ROPE,
    SHAPE,
)

pytestmark = pytest.mark.kernels_ci

NORMS = {"rmsnorm_rope": RMSNORM_ROPE, "across-heads": ACROSS_HEADS}
ROTATIONS = {"rope": ROPE, **NORMS}
CASES = {**ROTATIONS, **{name: case.but(BF16) for name, case in {**GATES, **MODULATIONS}.items()}}
QUANTIZING = Case(nk.act_and_mul_quant, BF16, **ACT_AND_MUL.keywords, format=nk.FP8())
# Rows that are too wide to fuse take another route.
each_width = pytest.mark.parametrize("width", [64, 8200])


def assert_refused(name, case, good, why="", **bad):
    """With a new result and a given one, and with and without a gradient: each is a route."""
    __tracebackhide__ = True
    out = case.op(**good)
    original = case.op(**good)
    untouched = [key for key in tensors_of(good) if key not in bad]
    for arguments in (good, with_leaves(good, untouched)):
        for destination in ({}, {"out": out}):
            try:
                case.op(**{**arguments, **destination, **bad})
            except ValueError as error:
                assert re.search(rf"\b{name}\b", str(error)), f"{why}: '{error}' lacks {name}"
            else:
                pytest.fail(f"{name} was accepted: {why or bad}")
    assert_identical(out, original, f"after refusing {name}: {why}")


def no_dense_tensor(tensor):
    return {
        "a number": 1.0,
        "a list": [1.0],
        "text": "x",
        "an array": tensor.float().cpu().numpy(),
        "sparse": tensor.to_sparse(),
    }


@each_width
@each("case", CASES)
def test_input(case, width, device):
    good = case.arguments((2, 2, 3, width), device)
    x = good["input"]
    for why, bad in {
        **no_dense_tensor(x),
        "nothing": None,
        "fp64": x.double(),
        "integers": x.to(torch.int32),
        "no dimensions": x[0, 0, 0, 0],
        "width 0": x[..., :0],
        "too wide": x[:1, :1, :1, :1].expand(0, 1, 1, 2**25 + 256),
    }.items():
        assert_refused("input", case, good, why, input=bad)


@each_width
@each("case", CASES)
def test_every_other_tensor(case, width, device):
    good = case.arguments((2, 2, 3, width), device)
    others = {**tensors_of(good), "out": case.op(**good)}
    for name in others.keys() - {"input"}:
        tensor = others[name]
        spoilt = {
            **no_dense_tensor(tensor),
            "fp64": tensor.double(),
            "the other 16-bit dtype": tensor.to(FP16),
            "integers": tensor.to(torch.int16),
            "too narrow": tensor[..., :24].clone(),
            "no dimensions": tensor.flatten()[0].clone(),
            "other rows": tensor.new_ones(5, 1, 1, tensor.shape[-1]),
            "other heads": tensor.new_ones(5, tensor.shape[-1]),
            "a higher rank": tensor.new_ones(1, 1, 1, 1, tensor.shape[-1]),
            "another device": tensor.to("cpu" if device.type == "cuda" else "meta"),
        }
        if name in ("cos", "sin", "scale", "residual", "input_scale"):
            spoilt["nothing"] = None
        for why, bad in spoilt.items():
            assert_refused(name, case, good, why, **{name: bad})


@each_width
@each("case", ROTATIONS)
def test_the_options_of_a_rotation(case, width, device):
    good = case.arguments((2, 2, 3, width), device)
    for name, values in {
        "pairing": ["interleaved", 0, None, ["halves"]],
        "rounding": ["twice", True, None],
        "rotary_dim": [0, -2, 31, width + 2, 2**40, 32.0, "32", True, (32,)],
    }.items():
        for value in values:
            assert_refused(name, case, good, **{name: value})


@each("case", ROTATIONS)
def test_narrow_tables_need_a_rotary_dim_that_fits_them(case, device):
    good = case.arguments(SHAPE, device)
    narrow = {name: good[name][..., :32] for name in ("cos", "sin")}
    assert_refused("rotary_dim", case, good, **narrow)
    for rotary_dim in (16, 48):
        assert_refused("cos", case, good, **narrow, rotary_dim=rotary_dim)
    assert_refused("sin", case, good, sin=good["sin"].to(FP32))
    assert_refused("cos", case, good, cos=good["cos"].to(torch.complex64))


@each("case", ROTATIONS)
def test_an_odd_width_needs_a_rotary_dim(case, device):
    with pytest.raises(ValueError, match="input must have an even width"):
        case.op(**case.arguments((2, 2, 63), device))


@each_width
@each("case", NORMS)
def test_the_options_of_the_norm(case, width, device):
    good = case.arguments((2, 2, 3, width), device)
    for name, values in {
        "eps": [-1e-6, math.nan, None, "1e-6"],
        "weight_offset": [None, "1"],
        "norm_rounding": ["twice", None],
    }.items():
        for value in values:
            assert_refused(name, case, good, **{name: value})


def test_across_heads_needs_heads_and_a_weight_for_all_of_them(device):
    good = ACROSS_HEADS.arguments(SHAPE, device)
    x = good["input"]
    assert_refused("input", ACROSS_HEADS, good, input=x[0, 0, 0])
    assert_refused("input", ACROSS_HEADS, good, input=x[:, :, :0])
    assert_refused("weight", ACROSS_HEADS, good, weight=good["weight"][:64])
    assert_refused("out", ACROSS_HEADS, good, out=torch.empty_like(x).flatten(-2))


@each("case", {"plain": ACT_AND_MUL, "quantising": QUANTIZING})
def test_the_options_of_a_gate(case, device):
    good = case.arguments(SHAPE, device)
    x = good["input"]
    for name, values in {
        "activation": ["relu", 0, None, torch.nn.SiLU()],
        "gate": ["odd", 1, None, x],
        "limit": [0, -7.0, math.nan, "7", (-7.0, 7.0)],
        "alpha": [None, "1.702"],
        "up_offset": [None, "1"],
    }.items():
        for value in values:
            assert_refused(name, case, good, **{name: value})
    assert_refused("alpha", case, good, alpha=1.702, activation="gelu")
    for gate in ("second", "even"):
        assert_refused("gate", case, good, gate=gate, up=x)
        assert_refused("input", case, good, gate=gate, input=x[..., 1:])


@pytest.mark.parametrize("code", [-1, 3, 2**32])
def test_an_operator_refuses_an_unknown_activation_or_position(code, device):
    x = ACT_AND_MUL.arguments(SHAPE, device)["input"]
    out, format = nk.act_and_mul(x), nk.FP8()
    for name, codes in {"activation": (code, 0), "gate": (0, code)}.items():
        inputs = (x, None, *codes, math.inf, 1.0, 0.0)
        for operator, arguments in [
            (activation.act_and_mul, inputs),
            (activation.act_and_mul_out, (out, *inputs)),
            (activation.backward, (out, *inputs, True, False)),
            (activation.producer.produce, (inputs, format, None)),
        ]:
            with pytest.raises(ValueError, match=name):
                operator(*arguments)


def test_an_operator_refuses_an_unknown_pairing(device):
    x, cos, sin = ROPE.arguments(SHAPE, device).values()
    with pytest.raises(ValueError, match="pairing"):
        operators.rope(x, cos, sin, None, 3)
    with pytest.raises(ValueError, match="pairing"):
        fused.rmsnorm_rope(x, None, 1e-6, 0.0, 0, 0, cos, sin, None, 3)


@pytest.mark.parametrize("trained", [False, True], ids=["inference", "training"])
def test_a_fused_operator_refuses_another_dtype_between_its_steps(trained, device):
    x, cos, sin = ROPE.arguments(SHAPE, device).values()
    x.requires_grad_(trained)
    for call in (
        lambda *norm: fused.rmsnorm_rope(x, None, *norm, 0, cos, sin, None, 0),
        lambda *norm: modulated_norm(x, *[None] * 4, *norm, False, cos, sin, 1.0, False)[0],
    ):
        assert_identical(call(*NormOptions(out_dtype=BF16).pack()), call(*NormOptions().pack()))
        with pytest.raises(ValueError, match=r"^out_dtype must be the input's dtype"):
            call(*NormOptions(out_dtype=FP32).pack())
