"""A small transformer learns the same way on normkern's ops as on PyTorch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkern as nk
from ops.reference import formulas

STEPS, BATCH, LENGTH, VOCABULARY, WIDTH, HEADS = 200, 8, 16, 32, 64, 2


class TinyTransformer(nn.Module):
    """One block with every differentiable op. `ops` is normkern, or the eager formulas."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.attention_in = nn.Linear(WIDTH, 4 * WIDTH)
        self.mlp_in, self.mlp_out = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.weights = nn.Parameter(torch.ones(4, WIDTH))
        self.biases = nn.Parameter(torch.zeros(2, WIDTH))
        self.head_weight = nn.Parameter(torch.ones(HEADS, WIDTH // HEADS))

    def forward(self, tokens, ops):
        weights, biases = self.weights.unbind(), self.biases.unbind()
        stream = self.embedding(tokens)
        x = ops.layernorm(stream, weight=weights[0], bias=biases[0])
        *qkv, gate = self.attention_in(x).chunk(4, -1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)) for part in qkv)
        mixed = attend(ops.rmsnorm(q, weight=self.head_weight), ops.rmsnorm(k), v)
        x = ops.gated_rmsnorm(mixed, gate, weight=weights[1])
        x, stream = ops.add_rmsnorm(x, stream, weight=weights[2])
        first, second = self.mlp_in(x).chunk(2, -1)
        x = self.mlp_out(ops.silu_and_mul(first) + ops.gelu_and_mul(second))
        return self.head(ops.add_layernorm(x, stream, weight=weights[3], bias=biases[1])[0])


def attend(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    future = scores.new_full((LENGTH, LENGTH), -torch.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", (scores + future).softmax(-1), v).flatten(-2)


def batches():
    """Random walks whose next token is one of three that follow from the last."""
    successors = torch.randint(VOCABULARY, (VOCABULARY, 3))
    tokens = [torch.randint(VOCABULARY, (STEPS, BATCH))]
    for _ in range(LENGTH):
        tokens.append(successors[tokens[-1], torch.randint(3, (STEPS, BATCH))])
    return torch.stack(tokens, -1)


def loss_curve(model, ops, data, autocast):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses = []
    for tokens in data:
        with torch.autocast(data.device.type, torch.bfloat16, enabled=autocast):
            logits = model(tokens[:, :-1], ops)
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize(
    ("autocast", "tolerance"), [(False, 1e-4), (True, 1e-2)], ids=["fp32", "bf16-autocast"]
)
def test_the_loss_follows_pytorchs_curve(autocast, tolerance, device):
    model, data = TinyTransformer().to(device), batches().to(device)
    expected = loss_curve(copy.deepcopy(model), formulas, data, autocast)
    assert expected[-10:].mean() < expected[0] / 2.5, "the baseline did not learn"
    torch.testing.assert_close(
        loss_curve(model, nk, data, autocast), expected, rtol=tolerance, atol=0
    )
