"""`inplace_rms_norm` and `inplace=True`: what they write, and what autograd learns of it."""

import pytest
import torch

import normkern as nk
from ops.support.compare import assert_identical
from ops.support.tensors import BF16, FP32, randn
from ops.support.tracing import PositionalCall, exported

from .cases import LAYERNORM

SHAPE = (2, 9, 256)


@pytest.mark.kernels_ci
def test_inplace_rms_norm_is_rmsnorm_into_its_input(device):
    x, weight, bias = LAYERNORM.arguments((5, 4096), device).values()
    options = {"bias": bias, "weight_offset": 1.0, "rounding": "stepwise"}
    expected = nk.rmsnorm(x, weight, 0.5, **options)
    assert nk.inplace_rms_norm(x, weight, 0.5, **options) is x
    assert_identical(x, expected)


def test_a_backward_pass_notices_that_its_tensor_was_overwritten(device):
    x = randn((3, 64), FP32, device)
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    nk.inplace_rms_norm(x, None, 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_leaf_is_not_overwritten(device):
    x = randn(SHAPE, BF16, device).requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        nk.inplace_rms_norm(x, None, 1e-6)


def test_a_leaf_residual_is_refused_before_the_input_is_written(device):
    x, residual = (randn(SHAPE, BF16, device) for _ in range(2))
    before = x.clone()
    with pytest.raises(RuntimeError, match="residual is a leaf"):
        nk.add_rmsnorm(x, residual.requires_grad_(), inplace=True)
    assert_identical(x, before)


# On the CPU the write is a `copy_`, which marks it anyway. Meta tensors are like the GPU's in this.
@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_backward_notices_that_an_exported_program_overwrote_its_tensor(where):
    x = torch.ones(3, 64, device=where)
    program = exported(PositionalCall(lambda x: nk.inplace_rms_norm(x, None, 1e-6)), (x,))
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    program(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
