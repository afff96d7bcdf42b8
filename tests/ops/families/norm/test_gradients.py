"""The norms' gradients where they are hard to get right."""

import pytest
import torch

import normkern as nk
from ops.reference import formulas
from ops.support.backward import (
    assert_accurate_gradients,
    expected_gradients,
    gradients,
    with_incoming,
    with_leaves,
)
from ops.support.compare import assert_accurate, assert_identical
from ops.support.marks import each
from ops.support.row_case import PER_SAMPLE, ROWS
from ops.support.shapes import KINDS_OF_WIDTH, shapes_of_one_pass
from ops.support.tensors import BF16, FP32, randn

from .cases import ADD_LAYERNORM, ADD_RMSNORM, GATED_RMSNORM, LAYERNORM, RMSNORM

SHAPE = (2, 9, 256)

RESIDUAL_FORMS = {
    "rmsnorm": ADD_RMSNORM,
    "fp32-residual": ADD_RMSNORM.but(residual=ROWS.of(FP32)),
    "layernorm-scaled": ADD_LAYERNORM.but(input_scale=PER_SAMPLE),
}


@each("case", {"layernorm": LAYERNORM, "fp32": ADD_RMSNORM.but(FP32), "gated": GATED_RMSNORM})
def test_rows_that_all_run_at_once(case, cuda):
    for shape in shapes_of_one_pass(cuda):
        assert_accurate_gradients(case, *with_incoming(case, shape, cuda), str(shape))


@each("case", {"rmsnorm": RMSNORM, "add_rmsnorm": ADD_RMSNORM, "gated_rmsnorm": GATED_RMSNORM})
def test_width_one(case, device):
    # Under a small eps this gradient is a difference of equal terms, and any answer is noise.
    assert_accurate_gradients(case, *with_incoming(case.but(eps=1.0), (999, 1), device))


def test_layernorm_with_a_large_mean(device):
    case = LAYERNORM.but(FP32, input=ROWS._replace(mean=1450.0, spread=0.5))
    for width in (769, *KINDS_OF_WIDTH[:3]):
        assert_accurate_gradients(case, *with_incoming(case, (16, width), device), f"width {width}")


@each("case", RESIDUAL_FORMS)
@pytest.mark.parametrize("loss_on", [("out",), ("summed",), ("out", "summed")], ids="+".join)
def test_a_loss_on_the_norm_the_sum_or_both(case, loss_on, device):
    for shape in [(3, 5, 2880), (2, 32_771, 16)]:
        arguments, incoming = with_incoming(case, shape, device)
        incoming = {name: incoming[name] for name in loss_on}
        assert_accurate_gradients(case, arguments, incoming, f"shape {shape}")


@each("case", {"layernorm": LAYERNORM.but(FP32), "gated_rmsnorm": GATED_RMSNORM})
def test_gradients_repeat_bit_for_bit(case, device):
    rows = 4099 if device.type == "cuda" else 37
    for width in (72, 4096):
        arguments, incoming = with_incoming(case, (rows, width), device)
        first = gradients(case.op, arguments, incoming)
        assert_accurate(first, *expected_gradients(case.formula, arguments, incoming))
        for _ in range(3):
            assert_identical(gradients(case.op, arguments, incoming), first, f"width {width}")


def test_a_skip_connection_shares_its_gradient_with_the_norm(device):
    def around(norm):
        return lambda input, weight: input + norm(input.sin(), weight=weight)

    arguments = RMSNORM.but(FP32).arguments(SHAPE, device)
    incoming = {"out": randn(SHAPE, FP32, device)}
    expected = expected_gradients(around(formulas.rmsnorm), arguments, incoming)
    assert_accurate(gradients(around(nk.rmsnorm), arguments, incoming), *expected)


def test_gradients_accumulate_separately_in_input_and_residual(device):
    arguments = ADD_RMSNORM.arguments(SHAPE, device)
    incoming = {"out": randn(SHAPE, BF16, device)}
    once = gradients(nk.add_rmsnorm, arguments, incoming)
    leaves = with_leaves(arguments)
    normed, _ = nk.add_rmsnorm(**leaves)
    for _ in range(2):
        normed.backward(incoming["out"], retain_graph=True)
    found = {name: leaf.grad for name, leaf in leaves.items()}
    assert_identical(found, {name: 2 * gradient for name, gradient in once.items()})


def test_a_vectorised_jacobian_is_pytorchs(device):
    x, weight = randn((2, 16), FP32, device), randn((16,), FP32, device)
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(
        jacobian(lambda x, w: nk.rmsnorm(x, w), (x, weight), vectorize=True),
        jacobian(lambda x, w: torch.nn.functional.rms_norm(x, (16,), w, 1e-6), (x, weight)),
    )
