"""Where `silu_and_mul` and `gelu_and_mul` round, and what they give for every 16-bit gate."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk
from ops.support.compare import assert_mostly_identical
from ops.support.marks import each
from ops.support.tensors import BF16, FP16

from .cases import GELU_AND_MUL, SILU_AND_MUL

HALVES = {"fp16": FP16, "bf16": BF16}
MANY_ROWS = (4, 128, 520)


@pytest.mark.kernels_ci
@each("dtype", HALVES)
@each(
    "case",
    {"silu": SILU_AND_MUL, "gelu": GELU_AND_MUL, "gelu_tanh": GELU_AND_MUL.but(approximate="tanh")},
)
def test_activations_round_before_the_product(case, dtype, device):
    arguments = case.but(dtype).arguments(MANY_ROWS, device)
    assert_mostly_identical(case.op(**arguments), case.formula(**arguments))


@each("dtype", HALVES)
@each(
    "activation",
    {
        "silu": (nk.silu_and_mul, F.silu, {}),
        "gelu": (nk.gelu_and_mul, F.gelu, {}),
        "gelu_tanh": (nk.gelu_and_mul, F.gelu, {"approximate": "tanh"}),
    },
)
def test_activations_take_every_finite_gate(activation, dtype, device):
    op, formula, options = activation
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    gate = gate[gate.isfinite()]
    result = op(gate.to(device), torch.ones_like(gate, device=device), **options).cpu()
    exact = formula(gate.double(), **options)
    # One rounding, after an fp32 factor between 0 and 1 whose error is absolute, as in 1 + erf.
    kind = torch.finfo(dtype)
    limit = kind.eps / 2 * exact.abs().clamp(min=kind.tiny) + 2**-22 * gate.double().abs()
    wrong = ~((result - exact).abs() <= limit)
    assert not wrong.any(), f"gates {gate[wrong][:5].tolist()} give {result[wrong][:5].tolist()}"
