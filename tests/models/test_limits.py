"""Limits that the docs state."""

import pytest
import torch
from torch import nn

import normkern as nk

from .compare import assert_same, gradients, normal, twins
from .specimens import WIDTH, Scaled


class AddsInPlace(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        h = x.clone()
        h += self.norm(h).sin()
        return h


def test_a_norms_input_may_be_overwritten_only_in_inference(device):
    """In 16 bits the stock norm saves an fp32 copy. The kernel saves the input, and says so."""
    stock, patched, _ = twins(AddsInPlace(Scaled()).to(device, torch.bfloat16))
    x = normal(9, WIDTH, device=device)
    with torch.no_grad():
        assert_same(patched(x), stock(x))
    assert gradients(stock, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(patched, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_torchscript_works_after_unpatch(device):
    stock, patched, _ = twins(nn.Sequential(nn.LayerNorm(WIDTH)).to(device))
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    patched(x)
    nk.unpatch(patched)
    assert torch.equal(torch.jit.script(patched)(x), stock(x))
