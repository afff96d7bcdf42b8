"""The mistakes that only a gated activation's caller can make."""

import math

import pytest
import torch

import normkern as nk
from normkern.ops.activation import operators as activation
from ops.support.marks import each
from ops.support.refusals import GoodCall, assert_refused
from ops.support.row_case import RowCase
from ops.support.shapes import HEAD_SHAPE
from ops.support.tensors import BF16, randn

from .cases import ACT_AND_MUL, SILU_AND_MUL

pytestmark = pytest.mark.kernels_ci

QUANTIZING = RowCase(nk.act_and_mul_quant, BF16, **ACT_AND_MUL.keywords, format=nk.FP8())


@each("case", {"plain": ACT_AND_MUL, "quantising": QUANTIZING})
def test_the_options_of_a_gate(case, device):
    good = GoodCall(case, HEAD_SHAPE, device)
    x = good.arguments["input"]
    good.assert_refuses_options(
        {
            "activation": ["relu", 0, None, torch.nn.SiLU()],
            "gate": ["odd", 1, None, x],
            "limit": [0, -7.0, math.nan, "7", (-7.0, 7.0)],
            "alpha": [None, "1.702"],
            "up_offset": [None, "1"],
        }
    )
    good.assert_refuses("alpha", alpha=1.702, activation="gelu")
    for gate in ("second", "even"):
        good.assert_refuses("gate", gate=gate, up=x)
        good.assert_refuses("input", gate=gate, input=x[..., 1:])


@each("case", {"plain": SILU_AND_MUL, "quantising": QUANTIZING})
def test_gate_and_up_need_an_even_width(case, device):
    arguments = {**case.arguments(HEAD_SHAPE, device), "input": randn((3, 129), BF16, device)}
    assert_refused("input", case.op, arguments, "width 129")


@pytest.mark.parametrize("code", [-1, 3, 2**32])
def test_an_operator_refuses_an_unknown_activation_or_position(code, device):
    x = ACT_AND_MUL.arguments(HEAD_SHAPE, device)["input"]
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
