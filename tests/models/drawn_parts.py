"""What the drawn forwards call."""

from contextlib import nullcontext

import torch
from torch import nn

WIDTH = 16


def apply_rotary(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def listed(*values, **keywords):
    return [*values, *keywords.values()]


class Parts(nn.Module):
    """`log` gets a copy of whatever other code is shown, in order."""

    def __init__(self):
        super().__init__()
        self.norm, self.layer_norm = nn.RMSNorm(WIDTH, eps=1e-2), nn.LayerNorm(WIDTH, eps=1e-2)
        self.plain_norm = nn.LayerNorm(WIDTH, eps=1e-2, elementwise_affine=False)
        self.linear, self.wrapped = nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH))
        self.act, self.nothing, self.log = nn.SiLU(), None, []
        self.manager = nullcontext()

    def seen(self, x, other=None):
        self.log += [y.detach().clone() if torch.is_tensor(y) else y for y in (x, other)]
        return x

    def halved(self, x):
        return x.mul_(0.5)
