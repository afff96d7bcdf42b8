"""Modules of experts, and the arguments of a call of one."""

import torch
import torch.nn.functional as F
from torch import nn

from .compare import normal
from .tiny import mixtures
from .tiny.language_configs import WIDTH
from .tiny.mixtures import EXPERTS, SLOTS


def experts_of(name, path="grouped_mm", device="cpu", dtype=torch.bfloat16):
    """Those of the first layer of a tiny model. `path` is the implementation in their config."""
    model = mixtures.build(name).model
    model.set_experts_implementation(path)
    return model.model.layers[0].mlp.experts.to(device, dtype)


def routed(tokens=24, slots=SLOTS, device="cpu", dtype=torch.bfloat16, of_routing=None, seed=0):
    """The rows are large enough to pass gpt-oss's limit."""
    scores = normal(tokens, EXPERTS, device=device, dtype=torch.float32, seed=seed + 1).softmax(1)
    weights, index = scores.topk(slots)
    x = normal(tokens, WIDTH, device=device, dtype=dtype, scale=8, seed=seed)
    return x, index, weights.to(of_routing or dtype)


class Loop(nn.Module):
    """Experts that share no name and no line with transformers'. Subclasses change one step."""

    def __init__(self):
        super().__init__()
        self.second = nn.Parameter(torch.randn(EXPERTS, WIDTH, 64) / 8)
        self.offset_of_second = nn.Parameter(torch.randn(EXPERTS, WIDTH))
        self.first = nn.Parameter(torch.randn(EXPERTS, 128, WIDTH) / 64)

    def forward(self, rows, chosen, shares):
        total = torch.zeros_like(rows, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, places = self.served(*torch.where(chosen == expert))
            result = self.expert(rows[tokens], expert) * shares[tokens, places, None]
            total.index_add_(0, tokens, result.float())
        return self.finish(total, shares).to(rows.dtype)

    def served(self, tokens, places):
        return tokens, places

    def expert(self, rows, expert):
        up, gate = F.linear(rows, self.first[expert]).chunk(2, -1)
        gated = F.gelu(gate, approximate="tanh") * up
        return F.linear(gated, self.second[expert]) + self.offset_of_second[expert]

    def finish(self, total, shares):
        return total
