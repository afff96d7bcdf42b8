"""Which part of a packed input can take the result."""

import pytest
import torch

import normkern as nk
from ops.reference import formulas
from ops.support.compare import assert_identical
from ops.support.refusals import assert_raises_untouched
from ops.support.shapes import HEAD_SHAPE
from ops.support.tensors import BF16, randn

from .cases import ACT_AND_MUL, GPT_OSS


@pytest.mark.parametrize("half", [0, 1], ids=["gate", "up"])
def test_an_activation_may_replace_half_of_its_input(half, device):
    x = randn((5, 2 * 136), BF16, device)
    expected = list(x.clone().chunk(2, -1))
    expected[half] = nk.silu_and_mul(x)
    nk.silu_and_mul(x, out=x.chunk(2, -1)[half])
    assert_identical(x, torch.cat(expected, -1))


@pytest.mark.parametrize("gate", ["first", "second"])
@pytest.mark.parametrize("half", [0, 1])
def test_a_packed_input_takes_the_result_in_either_half(gate, half, device):
    arguments = GPT_OSS.but(gate=gate).arguments(HEAD_SHAPE, device)
    expected = arguments["input"].clone()
    expected.chunk(2, -1)[half].copy_(nk.act_and_mul(**arguments))
    nk.act_and_mul(**arguments, out=arguments["input"].chunk(2, -1)[half])
    assert_identical(arguments["input"], expected)


def test_an_interleaved_input_cannot_take_the_result(device):
    arguments = ACT_AND_MUL.but(gate="even").arguments(HEAD_SHAPE, device)
    x = arguments["input"]
    for out in (*formulas.split_gate(x, None, "even"), *x.chunk(2, -1)):
        assert_raises_untouched(nk.act_and_mul, {**arguments, "out": out}, "out overlaps input")
