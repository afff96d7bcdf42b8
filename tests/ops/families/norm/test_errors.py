"""The mistakes that only a norm's caller can make."""

import pytest

import normkern as nk
from ops.support.refusals import GoodCall, assert_refused
from ops.support.tensors import BF16, FP32, randn

from .cases import ADD_RMSNORM, NORMS

pytestmark = pytest.mark.kernels_ci

SHAPE = (2, 3, 128)


@pytest.mark.parametrize(
    ("op", "name"),
    [("add_rmsnorm", "residual"), ("add_layernorm", "residual"), ("gated_rmsnorm", "gate")],
)
def test_rows_are_required_and_do_not_broadcast(op, name, device):
    good = GoodCall(NORMS[op], SHAPE, device)
    good.assert_refuses_options({name: [None, good.arguments[name][0, 0]]})


def test_inplace(device):
    arguments = {**ADD_RMSNORM.arguments(SHAPE, device), "inplace": True}
    x, residual = arguments["input"], arguments["residual"]
    for name, why, changes in [
        ("residual", "the input itself", {"residual": x}),
        ("residual", "stride 0", {"residual": residual[:1].expand(SHAPE)}),
        ("residual", "holding the weight", {"weight": residual[0, 0]}),
        ("out_dtype", "unlike the input's", {"out_dtype": FP32}),
    ]:
        assert_refused(name, nk.add_rmsnorm, {**arguments, **changes}, why)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: nk.layernorm(x, w, 1e-5), "bias must be a tensor or None, not float"),
        (lambda x, w: nk.layernorm(x, (128,), w, w), "weight must be a tensor or None, not tuple"),
        (lambda x, w: nk.rmsnorm(x, (128,), w, 1e-6), "weight must be a tensor or None, not tuple"),
        (lambda x, w: nk.rmsnorm(x, 1e-6), "weight must be a tensor or None, not float"),
        (lambda x, w: nk.rmsnorm(x, w, None), "eps must be a number, not NoneType"),
        (lambda x, w: nk.rmsnorm(x, x, w, "1"), "eps must be a number, not str"),
        (lambda x, w: nk.rmsnorm(x, None, w, 1e-6), "input must be a tensor"),
        (lambda x, w: nk.inplace_rms_norm(None, w, 1e-6), "X must be a tensor, not NoneType"),
        (lambda x, w: nk.inplace_rms_norm(x, 1.0, 1e-6), "W must be a tensor or None, not float"),
        (lambda x, w: nk.inplace_rms_norm(x, w, None), "eps must be a number, not NoneType"),
        (lambda x, w: nk.rmsnorm_quant(x, w, 1e-6), r"format must be FP8\(\)"),
        (lambda x, w: nk.silu_and_mul_quant(None, x, w), "out must be a tensor, not NoneType"),
    ],
)
def test_positional_arguments_in_another_librarys_order(call, message, device):
    with pytest.raises(ValueError, match=message):
        call(randn(SHAPE, BF16, device), randn(SHAPE[1:], BF16, device))
