"""The mistakes that only a rotation's caller can make."""

import pytest
import torch

from normkern.ops.modulation.fused import modulated_norm
from normkern.ops.norm.options import NormOptions
from normkern.ops.rope import fused, operators
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.refusals import GoodCall
from ops.support.shapes import HEAD_SHAPE
from ops.support.tensors import BF16, FP32

from .cases import ACROSS_HEADS, RMSNORM_ROPE, ROPE

pytestmark = pytest.mark.kernels_ci


NORMS = {"rmsnorm_rope": RMSNORM_ROPE, "across-heads": ACROSS_HEADS}
ROTATIONS = {"rope": ROPE, **NORMS}


@each("case", ROTATIONS)
def test_the_options_of_a_rotation(case, device):
    for shape in case.shapes.routes:
        GoodCall(case, shape, device).assert_refuses_options(
            {
                "pairing": ["interleaved", 0, None, ["halves"]],
                "rotary_dim": [0, -2, 31, shape[-1] + 2, 2**40, 32.0, "32", True, (32,)],
            }
        )


@each("case", ROTATIONS)
def test_narrow_tables_need_a_rotary_dim_that_fits_them(case, device):
    good = GoodCall(case, HEAD_SHAPE, device)
    cos, sin = good.arguments["cos"], good.arguments["sin"]
    narrow = {"cos": cos[..., :32], "sin": sin[..., :32]}
    good.assert_refuses("rotary_dim", **narrow)
    for rotary_dim in (16, 48):
        good.assert_refuses("cos", **narrow, rotary_dim=rotary_dim)
    good.assert_refuses("sin", sin=sin.to(FP32))
    good.assert_refuses("cos", cos=cos.to(torch.complex64))


@each("case", ROTATIONS)
def test_an_odd_width_needs_a_rotary_dim(case, device):
    with pytest.raises(ValueError, match="input must have an even width"):
        case.op(**case.arguments((2, 2, 63), device))


def test_across_heads_needs_heads_and_a_weight_for_all_of_them(device):
    good = GoodCall(ACROSS_HEADS, HEAD_SHAPE, device)
    x, weight = good.arguments["input"], good.arguments["weight"]
    good.assert_refuses("input", input=x[0, 0, 0])
    good.assert_refuses("input", input=x[:, :, :0])
    good.assert_refuses("weight", weight=weight[:64])
    good.assert_refuses("out", out=torch.zeros_like(x).flatten(-2))


def test_an_operator_refuses_an_unknown_pairing(device):
    x, cos, sin = ROPE.arguments(HEAD_SHAPE, device).values()
    with pytest.raises(ValueError, match="pairing"):
        operators.rope(x, cos, sin, None, 3)
    with pytest.raises(ValueError, match="pairing"):
        fused.rmsnorm_rope(x, None, 1e-6, 0.0, 0, 0, cos, sin, None, 3)


@pytest.mark.parametrize("trained", [False, True], ids=["inference", "training"])
def test_a_fused_operator_refuses_another_dtype_between_its_steps(trained, device):
    x, cos, sin = ROPE.arguments(HEAD_SHAPE, device).values()
    x.requires_grad_(trained)
    for call in (
        lambda *norm: fused.rmsnorm_rope(x, None, *norm, 0, cos, sin, None, 0),
        lambda *norm: modulated_norm(x, *[None] * 4, *norm, False, cos, sin, 1.0, False)[0],
    ):
        assert_identical(call(*NormOptions(out_dtype=BF16).pack()), call(*NormOptions().pack()))
        with pytest.raises(ValueError, match=r"^out_dtype must be the input's dtype"):
            call(*NormOptions(out_dtype=FP32).pack())
