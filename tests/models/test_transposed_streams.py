"""A residual stream that is a transposed view fuses, and its results keep the stock strides."""

import copy

import pytest
import torch
from torch import nn

from . import expressions
from .compare import Launches, assert_same, assert_same_gradients, normal, twins
from .expressions import Parts
from .specimens import WIDTH
from .tiny import diffusion

TOKENS = 640
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def columns(x):
    return x.mT.contiguous().mT


class Block(Parts):
    """As HunyuanVideo writes it."""

    def forward(self, stream, x, gate, scale, shift):
        stream = stream + x * gate
        y = self.bare_norm(stream) * (1 + scale) + shift
        return stream + gate * y.flip(-1), y


class StreamSecond(Parts):
    """The sum takes the layout of its first operand."""

    def forward(self, stream, x, gate, scale, shift):
        stream = gate * x + stream
        y = self.bare_norm(stream) * (1 + scale) + shift
        return stream + gate * y.flip(-1), y


class Widened(Parts):
    """As Wan writes it."""

    def forward(self, stream, x, gate, scale, shift):
        gate, scale, shift = gate.float(), scale.float(), shift.float()
        stream = (stream.float() + x * gate).type_as(stream)
        y = (self.bare_norm(stream.float()) * (1 + scale) + shift).type_as(stream)
        return (stream.float() + y.flip(-1) * gate).type_as(stream), y


class NormKeepsTheLayout(Parts):
    """The norm is elementwise code, and has a weight."""

    def forward(self, stream, x, gate, scale, shift):
        stream = stream + x * gate
        y = self.norm(stream) * (1 + scale) + shift
        return stream + gate * y.flip(-1), y


class Unmodulated(Parts):
    def forward(self, stream, x, gate, scale, shift):
        stream = stream + x * gate
        y = self.layer_norm(stream)
        return stream + gate * y.flip(-1), y


class SumNotKept(Parts):
    def forward(self, stream, x, gate, scale, shift):
        return self.layer_norm(stream + x * gate)


class Modulation(Parts):
    def forward(self, stream, x, gate, scale, shift):
        return stream * (1 + scale) + shift


def inputs(device, dtype=torch.bfloat16, samples=1, tokens=TOKENS, factor_tokens=1):
    stream, x = (normal(samples, tokens, WIDTH, device=device, dtype=dtype, seed=i) for i in (0, 1))
    factors = normal(samples, factor_tokens, 3 * WIDTH, device=device, dtype=dtype, seed=2)
    return columns(stream), x, *factors.chunk(3, -1)


@torch.no_grad()
def launches(module, *args):
    """Of a call that repeats a plan."""
    stock, patched, _ = twins(module.to(args[0].device, args[0].dtype))
    assert_same(patched(*args), stock(*args))
    args = [x.clone().mul_(0.7) if x.shape[1] > 1 else x for x in args]
    with Launches() as seen:
        assert_same(patched(*args), stock(*args))
    return seen.counts


@each_dtype
@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (Block, {"scaled_add_out": 2, "layernorm_out": 1}),
        (StreamSecond, {"scaled_add_out": 1, "layernorm_out": 1, "scaled_add": 1}),
        (Widened, {"scaled_add_out": 2, "layernorm_out": 1}),
        (NormKeepsTheLayout, {"scaled_add_out": 2, "rmsnorm_out": 1, "modulate_out": 1}),
        (Unmodulated, {"scaled_add_out": 2, "layernorm_out": 1}),
        (SumNotKept, {"scaled_add_out": 1, "layernorm_out": 1}),
        (Modulation, {"modulate_out": 1}),
    ],
)
def test_each_rule(cls, expected, dtype, device):
    assert launches(cls(), *inputs(device, dtype)) == expected


@pytest.mark.parametrize(
    ("samples", "norms"),
    [(2, {"layernorm_out": 2}), (6, {"layernorm_out": 1, "modulate_out": 1})],
)
def test_samples_with_factors_of_their_own(samples, norms, device):
    assert launches(Block(), *inputs(device, samples=samples)) == {"scaled_add_out": 2, **norms}


def test_samples_that_share_their_factors(device):
    stream, x, *factors = inputs(device, samples=6)
    seen = launches(Block(), stream, x, *(factor[0] for factor in factors))
    assert seen == {"scaled_add_out": 2, "layernorm_out": 1}


@pytest.mark.parametrize("changes", [{"tokens": 641}, {"tokens": 64}, {"factor_tokens": TOKENS}])
def test_an_add_whose_gate_would_be_written_out_in_full_runs_as_written(changes, device):
    seen = launches(Block(), *inputs(device, **changes))
    assert seen["layernorm_out"] == 1 and not any("add" in name for name in seen)


@pytest.mark.parametrize("cls", [Block, StreamSecond, NormKeepsTheLayout])
@torch.no_grad()
def test_a_slice_of_the_stream_and_a_transposed_branch(cls, device):
    stream, x, *factors = inputs(device, samples=2, tokens=TOKENS + 3)
    stock, patched, _ = twins(cls().to(device, torch.bfloat16))
    for branch in (x, columns(x)):
        for start in (0, 3):  # The second has the same signature, and so repeats the plan.
            args = (stream[:, start:][:, :TOKENS], branch[:, start:][:, :TOKENS], *factors)
            with Launches() as seen:
                assert_same(patched(*args), stock(*args))
            assert seen.counts["scaled_add_out"]


@pytest.mark.parametrize("cls", [expressions.ScaledAdd, expressions.Modulation])
@torch.no_grad()
def test_without_a_norm_the_bits_and_strides_are_the_stock_ones(cls, device):
    stream, x, gate, *_ = inputs(device, samples=2)
    args = (stream, x if cls is expressions.ScaledAdd else gate.cos(), gate)
    stock, patched, _ = twins(cls().to(device))
    with Launches() as seen:
        ours, theirs = patched(*args), stock(*args)
    assert seen.total == 1 and torch.equal(ours, theirs)
    assert ours.stride() == theirs.stride() == stream.stride() and ours._base is None


@torch.no_grad()
def test_factors_that_do_not_broadcast_raise_the_stock_error(device):
    _, patched, _ = twins(Block().to(device, torch.bfloat16))
    with pytest.raises(RuntimeError, match="must match the size"):
        patched(*inputs(device, samples=3)[:2], *inputs(device, samples=2)[2:])


def test_gradients(device):
    stock, patched, _ = twins(Block().to(device))
    assert_same_gradients(patched, stock, *inputs(device, torch.float32, samples=2))


@torch.no_grad()
def test_autocast(device):
    stock, patched, _ = twins(Block().to(device))
    stream, *others = inputs(device)
    with torch.autocast(device.type, torch.bfloat16), Launches() as seen:
        assert_same(patched(stream.float(), *others), stock(stream.float(), *others))
    assert seen.counts["scaled_add_out"] and seen.counts["layernorm_out"]


@pytest.mark.usefixtures("plain_backends")
@torch.no_grad()
def test_a_block_of_hunyuan_video(device):
    model = diffusion.build("HunyuanVideoTransformer3DModel").model
    block = copy.deepcopy(model.transformer_blocks[0]).to(device)
    stock, patched, report = twins(nn.ModuleList([block]))
    width = block.attn.query_dim
    video, text, time = (
        normal(*shape, width, device=device, dtype=torch.float32, seed=seed)
        for seed, shape in enumerate([(1, TOKENS), (1, 6), (1,)])
    )
    with Launches() as seen:
        ours = patched[0](columns(video), text, time)
    assert_same(ours, stock[0](columns(video), text, time))
    assert not ours[0].is_contiguous()
    assert (seen.counts["scaled_add_out"], seen.counts["layernorm_out"]) == (2, 2)
    assert not report.fallbacks
