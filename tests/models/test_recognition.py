"""A module is patched for what it computes, and left alone on any doubt."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkern as nk

from .compare import assert_same_gradients, check_call, normal, twins
from .specimens import WIDTH, Gated, Scaled, rms


def norm_with(forward, **attributes):
    module = type("SomeNorm", (Scaled,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def vector():
    return nn.Parameter(torch.zeros(WIDTH))


def centred(x):
    return x.float() - x.float().mean(-1, keepdim=True)


NORMS = {
    "RMSNorm, eps 1e-06, rounded stepwise": Scaled,
    "RMSNorm, eps 0.25, rounded stepwise": lambda: Scaled(floor=0.25),
    "RMSNorm, eps 0, rounded stepwise": lambda: Scaled(floor=0.0),
    "RMSNorm, eps 3.7e-09, rounded once": lambda: norm_with(
        lambda m, x: (rms(x, 3.7e-9) * m.g).to(x.dtype)
    ),
    "RMSNorm, eps 1e-06, 0.5 + weight, rounded once": lambda: norm_with(
        lambda m, x: (rms(x) * (m.g.float() + m.base)).to(x.dtype), base=0.5
    ),
    "RMSNorm, eps 1e-06, 1 + weight, rounded stepwise": lambda: norm_with(
        lambda m, x: rms(x).to(x.dtype) * (1 + m.g)
    ),
    "RMSNorm, eps 1e-06, 1 + weight, rounded once": lambda: norm_with(
        lambda m, x: (rms(x) * (1 + m.g)).to(x.dtype)
    ),
    "RMSNorm, eps 1e-06, bias, rounded stepwise": lambda: norm_with(
        lambda m, x: rms(x).to(x.dtype) * m.weird + m.g, weird=vector()
    ),
    "RMSNorm, eps 1e-06, no weight, rounded once": lambda: norm_with(
        lambda m, x: rms(x).to(x.dtype)
    ),
    "RMSNorm, eps 1.19209e-07, rounded once": lambda: nn.RMSNorm(WIDTH),
    "LayerNorm, eps 1e-06, rounded once": lambda: norm_with(
        lambda m, x: (rms(centred(x)) * m.g).to(x.dtype)
    ),
    "LayerNorm, eps 1e-05, bias, rounded once": lambda: nn.LayerNorm(WIDTH),
    "LayerNorm, eps 1e-05, rounded once": lambda: nn.LayerNorm(WIDTH, bias=False),
}


@pytest.mark.parametrize("description", NORMS)
def test_finds_the_formula(description, device):
    stock, patched, report = twins(NORMS[description]().to(device))
    assert report.patched == {"": description}
    assert_same_gradients(patched, stock, normal(4, 9, WIDTH, device=device, dtype=torch.float32))
    for scale in (1.0, 1e-4):
        x = normal(4, 9, WIDTH, device=device, scale=scale)
        check_call(stock.bfloat16(), patched.bfloat16(), x, launches=1)


def test_finds_a_gate_under_any_name(device):
    stock, patched, report = twins(Gated().to(device, torch.bfloat16))
    assert report.patched == {"": "RMSNorm, eps 1e-06, sigmoid gate after, rounded once"}
    x, z = (normal(36, WIDTH, device=device, seed=seed) for seed in (0, 1))
    check_call(stock, patched, x, z, launches=1)
    check_call(stock, patched, x, z=z, launches=1)
    check_call(stock, patched, x, launches=1)
    check_call(stock, patched, x, z[:1], launches=0)
    check_call(stock, patched, x, z, residual=z, launches=0)


def test_takes_a_weight_for_each_head(device):
    stock, patched, _ = twins(Scaled((4, WIDTH)).to(device, torch.bfloat16))
    check_call(stock, patched, normal(2, 5, 4, WIDTH, device=device), launches=1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def remembers(m, x):
    m.calls = 1
    return rms(x)


def logs(m, x):
    m.log.append(1)
    return rms(x)


def frozen_statistics(m, x):
    with torch.no_grad():
        rstd = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    return x * rstd


IMPOSTORS = {
    "eps outside the root": lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-8),
    "unbiased variance": lambda m, x: centred(x) / (x.var(-1, keepdim=True) + 1e-6).sqrt(),
    "a sum for the mean": lambda m, x: x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt(),
    "a constant factor": lambda m, x: rms(x) * 1.001,
    "the weight squared": lambda m, x: rms(x) * m.g * m.g,
    "a guess at the layout": lambda m, x: (
        rms(x.transpose(1, -1)) if x.dim() > 2 and x.shape[1] == WIDTH else rms(x)
    ),
    "a branch on length": lambda m, x: rms(x) * 2 if x.size(0) > 4096 else rms(x),
    "a branch on values": lambda m, x: x if x.sum() > 1e30 else rms(x),
    "groups": lambda m, x: rms(x.unflatten(-1, (2, -1))).flatten(-2),
    "a clamp that rarely bites": lambda m, x: rms(x).clamp(-1e4, 1e4),
    "dropout": lambda m, x: F.dropout(rms(x), 1e-9, m.training),
    "another result in training": lambda m, x: rms(x) * (2 if m.training else 1),
    "a detached gradient": lambda m, x: rms(x) * m.g.detach(),
    "a gradient of its own": lambda m, x: Reversed.apply(rms(x)),
    "statistics without a gradient": frozen_statistics,
    "in place": lambda m, x: x.mul_(torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)),
    "two results": lambda m, x: (rms(x), x),
    "state": remembers,
    "shared state": logs,
    "torch's generator": lambda m, x: rms(x) + 0 * torch.rand(1),
    "Python's generator": lambda m, x: x if random.random() < 1e-9 else rms(x),
    "NumPy's generator": lambda m, x: x if numpy.random.rand() < 1e-9 else rms(x),
    "16-bit statistics": lambda m, x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6),
}


def generator_states():
    _, key, position, *_ = numpy.random.get_state()
    return random.getstate(), key.tolist(), position, torch.get_rng_state().tolist()


@torch.no_grad()
def test_a_norm_over_the_channels_of_images_alone():
    def forward(m, x):
        return rms(x.movedim(1, -1)).movedim(-1, 1) if x.dim() == 4 else rms(x)

    stock, patched, _ = twins(norm_with(forward))
    check_call(stock, patched, normal(2, WIDTH, 3, WIDTH, dtype=torch.float32), launches=1)
    check_call(stock, patched, normal(2, WIDTH, WIDTH, dtype=torch.float32), launches=0)


@pytest.mark.parametrize("flaw", IMPOSTORS)
def test_leaves_an_impostor_alone(flaw):
    module = norm_with(IMPOSTORS[flaw], log=[]).bfloat16()
    attributes, states = dict(vars(module)), generator_states()
    report = nk.patch(module)
    assert not report.patched
    assert report.skipped[""].startswith("SomeNorm: it")
    assert vars(module) == attributes and not module.log
    assert generator_states() == states


@pytest.mark.parametrize(
    "module",
    [
        nn.LayerNorm((4, WIDTH)),
        nn.InstanceNorm2d(WIDTH),
        nn.BatchNorm1d(WIDTH),
        nn.LazyBatchNorm1d(),
    ],
    ids=lambda module: type(module).__name__,
)
def test_leaves_other_stock_norms_alone(module):
    report = nk.patch(module)
    assert not report.patched and list(report.skipped) == [""]


def test_a_norm_with_a_child_is_reported():
    module = norm_with(lambda m, x: m.drop(rms(x)), drop=nn.Dropout())
    assert "uses dropout" in nk.patch(module).skipped[""]


def test_a_built_in_width_is_not_taken_for_any_width():
    class Grouped(nn.Module):
        def __init__(self):
            super().__init__()
            self.group = 32

        def forward(self, x):
            return rms(x.unflatten(-1, (-1, self.group))).flatten(-2).to(x.dtype)

    stock, patched, _ = twins(Grouped())
    check_call(stock, patched, normal(64, 32), launches=1)
    check_call(stock, patched, normal(64, 128), launches=0)


def test_instances_of_one_class_are_told_apart():
    report = nk.patch(nn.Sequential(Scaled(floor=1e-6), Scaled(floor=1e-3), Scaled(floor=1e-6)))
    assert [text.split(", ")[1] for text in report.patched.values()] == [
        "eps 1e-06",
        "eps 0.001",
        "eps 1e-06",
    ]


def test_16_bit_statistics_are_patched_in_float32_only():
    stock, patched, report = twins(norm_with(IMPOSTORS["16-bit statistics"]))
    assert report.patched[""].endswith("in float32 only")
    check_call(stock, patched, normal(36, WIDTH, dtype=torch.float32), launches=1)
    check_call(stock, patched, normal(36, WIDTH), launches=0)
