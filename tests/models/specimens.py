"""Modules that no library has, written as a model's author might."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 96


def rms(x, eps=1e-6):
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class Scaled(nn.Module):
    """Llama's norm under other names. Subclasses change the forward."""

    def __init__(self, width=WIDTH, floor=1e-6):
        super().__init__()
        self.g = nn.Parameter(torch.ones(width))
        self.floor = floor

    def forward(self, x):
        return self.g * rms(x, self.floor).to(x.dtype)


class Gated(Scaled):
    def forward(self, x, z=None, residual=None):
        y = self.g * rms(x if residual is None else x + residual, self.floor)
        return (y if z is None else y * z.float().sigmoid()).to(x.dtype)


class Mlp(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.out = nn.Linear(2 * WIDTH, WIDTH)
        self.act = act or nn.SiLU()

    def forward(self, x):
        return self.out(self.act(self.a(x)) * self.b(x))


class Modulated(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.norm = norm or nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.linear = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x, condition):
        scale, shift = self.linear(F.silu(condition)).chunk(2, dim=1)
        return self.norm(x) * (1 + scale[:, None]) + shift[:, None]


class PreNorm(nn.Module):
    """A norm, an add with the norm after it, and a gate."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Scaled(), Scaled()
        self.mix, self.mlp = nn.Linear(WIDTH, WIDTH), Mlp()

    def forward(self, x):
        x = x + self.mix(self.first(x))
        return x + self.mlp(self.second(x))


def block():
    """Three norms and one activation."""
    return nn.Sequential(Scaled(), Mlp(), nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-6))
