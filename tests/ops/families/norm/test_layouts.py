"""The views that models hand to a norm."""

import pytest
import torch

import normkern as nk
from ops.support.compare import assert_identical
from ops.support.probes import allocated_bytes
from ops.support.tensors import BF16, FP32, randn

LEADING = (2, 3, 2, 5)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("transposed", [False, True], ids=["tokens-first", "heads-first"])
def test_q_is_normalised_inside_qkv(transposed, device):
    qkv, weight = randn((7, 4096), BF16, device), randn((128,), BF16, device)
    original = qkv.clone()
    q = qkv[:, :2048].view(7, 16, 128)
    q = q.transpose(0, 1) if transposed else q
    expected = nk.rmsnorm(q.contiguous(), weight)
    assert_identical(nk.rmsnorm(q, weight), expected)
    nk.inplace_rms_norm(q, weight, 1e-6)
    assert_identical({"q": q, "kv": qkv[:, 2048:]}, {"q": expected, "kv": original[:, 2048:]})


@pytest.mark.parametrize("op", [nk.rmsnorm, nk.layernorm])
def test_parameters_broadcast_over_any_leading_dimensions(op, device):
    x = randn((*LEADING, 72), BF16, device)
    shapes = [(1,), (5,), (2, 1), (3, 1, 5), (2, 1, 2, 1), (1, 3, 1, 5), (1, 1, 1, 1), LEADING]
    for of_weight, of_bias in zip(shapes, shapes[3:] + shapes):
        weight, bias = randn((*of_weight, 72), BF16, device), randn((*of_bias, 72), FP32, device)
        assert_identical(
            op(x, weight, bias=bias),
            op(x, weight.expand_as(x).contiguous(), bias=bias.expand_as(x).contiguous()),
            f"weight {of_weight}, bias {of_bias}",
        )


def test_modulation_reads_chunks_of_one_tensor(device):
    x = randn((3, 17, 1152), BF16, device)
    shift, scale, *_ = randn((3, 6 * 1152), BF16, device).chunk(6, dim=1)
    result = nk.layernorm(x, scale[:, None], shift[:, None], weight_offset=1.0)
    samples = [nk.layernorm(*sample, weight_offset=1.0) for sample in zip(x, scale, shift)]
    assert_identical(result, torch.stack(samples))


def test_broadcast_parameters_are_read_where_they_lie(cuda):
    x, residual = randn((2, 3, 17, 128), BF16, cuda)
    shift, scale, gate = randn((3, 1, 3 * 128), BF16, cuda).chunk(3, -1)

    def modulate():
        nk.add_layernorm(x, residual, scale, shift, input_scale=gate, inplace=True)

    assert allocated_bytes(modulate) == 0
