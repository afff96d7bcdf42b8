"""Code that agrees with a kernel on every small sample, and differs in some real calls."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .compare import assert_same, normal, twins
from .expressions import apply_rotary
from .rotations import Caller
from .specimens import WIDTH, Scaled, rms


def apply_rotary_with_log_scaling(x, cos, sin):
    """Qwen's way to go beyond the length that it was trained at."""
    return apply_rotary(x, cos, sin) * max(1.0, math.log(x.shape[1], 64))


def apply_rotary_with_a_ratio(x, cos, sin):
    stretch = x.shape[1] / 64
    return apply_rotary(x, cos, sin) * (stretch if stretch > 1 else 1)


@pytest.mark.parametrize("function", [apply_rotary_with_log_scaling, apply_rotary_with_a_ratio])
def test_a_rotation_that_depends_on_the_length(function, device):
    stock, patched, _ = twins(Caller(function))
    x = normal(2, 128, 3, WIDTH, device=device)
    cos, sin = (normal(128, 1, WIDTH, device=device, seed=seed) for seed in (1, 2))
    assert_same(patched(x, cos, sin), stock(x, cos, sin))


def test_a_norm_that_depends_on_the_length(device):
    class Tempered(nn.Module):
        def forward(self, x):
            return (rms(x) * max(1.0, x.shape[-2] / 512)).to(x.dtype)

    stock, patched, _ = twins(Tempered())
    x = normal(1, 1024, WIDTH, device=device)
    assert_same(patched(x), stock(x))


def test_a_norm_that_takes_images_channels_first(device):
    """It refuses a probe's images, whose channels are not its width, but not a square one."""

    class Either(nn.LayerNorm):
        def forward(self, x):
            if x.dim() == 4:
                return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            return super().forward(x)

    stock, patched, _ = twins(Either(32).to(device))
    x = normal(2, 32, 32, 32, device=device, dtype=torch.float32)
    assert_same(patched(x), stock(x))


def test_a_gate_that_takes_images_channels_first(device):
    class Either(nn.Module):
        def swiglu(self, x):
            gate, up = x.chunk(2, dim=1 if x.dim() == 4 else -1)
            return F.silu(gate) * up

        def forward(self, x):
            return self.swiglu(x)

    stock, patched, _ = twins(Either())
    x = normal(2, 32, 8, 8, device=device)
    assert_same(patched(x), stock(x))


class StaysWideInTraining(Scaled):
    def forward(self, x):
        y = self.g * rms(x)
        return y if self.training else y.to(x.dtype)


class RoundsLessInTraining(Scaled):
    def forward(self, x):
        return (self.g * rms(x)).to(x.dtype) if self.training else super().forward(x)


@pytest.mark.parametrize("cls", [StaysWideInTraining, RoundsLessInTraining])
def test_a_norm_whose_casts_depend_on_the_mode(cls, device):
    stock, patched, _ = twins(cls().to(device, torch.bfloat16))
    x = normal(36, WIDTH, device=device)
    for training in (False, True):
        assert_same(patched.train(training)(x), stock.train(training)(x))


@pytest.mark.parametrize("shape", [(1, 1, WIDTH), (1, WIDTH), (1,)], ids=str)
@pytest.mark.parametrize("leading", [(), (9,), (2, 9)], ids=str)
def test_a_weight_that_broadcasts(shape, leading, device):
    stock, patched, _ = twins(Scaled(shape).to(device))
    x = normal(*leading, WIDTH, device=device, dtype=torch.float32)
    assert_same(patched(x), stock(x))
