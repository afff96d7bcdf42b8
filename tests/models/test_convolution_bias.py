"""A convolution's bias is added by the GroupNorm or the residual add after it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .compare import Launches, assert_same, assert_same_gradients, normal, twins

CHANNELS = 32
FUSED = {"groupnorm": 1, "biased_groupnorm": 1, "biased_add": 1}
UNFUSED = {"groupnorm": 2}
FORMATS = {"first": torch.contiguous_format, "last": torch.channels_last}


class Sum(nn.Module):
    def __init__(self, make=nn.Conv2d, channels=CHANNELS, **options):
        super().__init__()
        self.conv = make(CHANNELS, channels, 3, padding=1, **options)
        self.shortcut = make(CHANNELS, channels, 1)

    def forward(self, x):
        return self.shortcut(x) + self.conv(x)


class Residual(Sum):
    def forward(self, x, residual):
        return residual + self.conv(x)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.norm, self.act = nn.GroupNorm(4, CHANNELS), nn.SiLU()

    def forward(self, x, time):
        h = self.conv(x)
        h = h + self.act(time)
        return F.silu(self.norm(h))


class NormedAndKept(Normed):
    def forward(self, x, time):
        h = self.conv(x)
        return self.norm(h), h


class InputIsOverwritten(Normed):
    def __init__(self):
        super().__init__()
        self.act.inplace = True

    def forward(self, x, time):
        x = x.clone()
        h = self.conv(x)
        x = self.act(x)
        return self.norm(h), x


@pytest.fixture(autouse=True)
def exact_products(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def dtype(device):
    """Only cuDNN leaves a 16-bit bias to a second pass."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def image(device, dtype, size=(9, 16), seed=0):
    return normal(2, CHANNELS, *size, device=device, dtype=dtype, seed=seed)


def resnet(device, dtype, **options):
    block = pytest.importorskip("diffusers.models.resnet").ResnetBlock2D
    options = {"in_channels": CHANNELS, "groups": 4, "temb_channels": 24} | options
    stock, patched, _ = twins(block(**options).to(device, dtype).eval())
    time = options["temb_channels"] and normal(2, 24, device=device, dtype=dtype)
    return stock, patched, image(device, dtype), time


@torch.no_grad()
def launches(stock, patched, *args, compare=assert_same):
    for _ in range(2):  # The second call repeats the plan.
        with Launches() as seen:
            ours = patched(*args)
        compare(ours, stock(*args))
    return seen.counts


def assert_close(ours, theirs):
    """For a whole block, whose second convolution spreads a norm's last bit."""
    assert ours.dtype == theirs.dtype
    limit = 1e-5 if ours.dtype == torch.float32 else 2**-8
    assert (ours.float() - theirs.float()).norm() <= limit * theirs.float().norm()


def assert_same_bits(ours, theirs):
    """On the CPU the bias is one more term of the convolution's own sum."""
    assert_same(ours, theirs)
    assert ours.is_cpu or torch.equal(ours, theirs)


@pytest.mark.parametrize("memory", FORMATS)
@pytest.mark.parametrize("options", [{}, {"temb_channels": None}, {"out_channels": 48}], ids=str)
def test_a_block_of_diffusers(options, memory, device, dtype):
    stock, patched, x, time = resnet(device, dtype, **options)
    for each in (stock, patched):
        each.to(memory_format=FORMATS[memory])
    x = x.to(memory_format=FORMATS[memory])
    assert launches(stock, patched, x, time, compare=assert_close) == FUSED


@pytest.mark.parametrize("make", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_add_has_the_stock_bits(make, narrow, device):
    stock, patched, _ = twins(Sum(make).to(device, narrow))
    x = image(device, narrow, size=(5, 6, 7)[: stock.conv.weight.dim() - 2])
    is_fused = device.type == "cuda" or narrow == torch.float32
    seen = launches(stock, patched, x, compare=assert_same_bits)
    assert seen == ({"biased_add": 1} if is_fused else {})


@pytest.mark.parametrize("rows", [1, 2])
def test_the_norm_takes_the_bias_and_a_shift(rows, device, dtype):
    stock, patched, report = twins(Normed().to(device, dtype))
    time = normal(rows, CHANNELS, 1, 1, device=device, dtype=dtype)
    assert launches(stock, patched, image(device, dtype), time) == {"biased_groupnorm": 1}
    assert not report.fallbacks


def test_a_shift_for_each_pixel_is_added_by_the_add(device, dtype):
    stock, patched, _ = twins(Normed().to(device, dtype))
    seen = launches(stock, patched, image(device, dtype), image(device, dtype, seed=1))
    assert seen == {"biased_add": 1, "groupnorm": 1}


@pytest.mark.parametrize("cls", [NormedAndKept, InputIsOverwritten])
def test_a_result_or_an_input_that_other_code_touches(cls, device, dtype):
    stock, patched, _ = twins(cls().to(device, dtype))
    assert launches(stock, patched, image(device, dtype), None) == {"groupnorm": 1}


def test_the_residual_is_left_as_it_was_and_chooses_the_layout(device, dtype):
    stock, patched, _ = twins(Residual().to(device, dtype))
    x, residual = image(device, dtype), image(device, dtype, seed=1)
    assert launches(stock, patched, x, residual, compare=assert_same_bits) == {"biased_add": 1}
    assert torch.equal(residual, image(device, dtype, seed=1))
    others = residual.to(memory_format=torch.channels_last), residual[:1], residual.double()
    for other in others:
        assert not launches(stock, patched, x, other, compare=assert_same_bits)


@pytest.mark.parametrize(
    ("options", "size"),
    [({"padding_mode": "reflect"}, (9, 16)), ({"channels": 1}, (9, 16)), ({}, (1, 1))],
    ids=str,
)
def test_odd_convolutions(options, size, device, dtype):
    stock, patched, _ = twins(Sum(**options).to(device, dtype))
    launches(stock, patched, image(device, dtype, size), compare=assert_same_bits)


def test_an_image_without_a_batch(device, dtype):
    stock, patched, _ = twins(Sum().to(device, dtype))
    assert not launches(stock, patched, image(device, dtype)[0])


def test_a_hook_sees_the_convolution_with_its_bias(device, dtype):
    stock, patched, x, time = resnet(device, dtype)
    launches(stock, patched, x, time, compare=assert_close)
    for each in (stock, patched):
        for conv in (each.conv1, each.conv2):
            conv.register_forward_hook(lambda _, args, y: y.abs())
    assert launches(stock, patched, x, time, compare=assert_close) == UNFUSED


def test_a_new_bias_is_read(device, dtype):
    stock, patched, _ = twins(Sum().to(device, dtype))
    for bias in (stock.conv.bias.detach().flip(0), None):
        launches(stock, patched, image(device, dtype))
        for each in (stock, patched):
            each.conv.bias = bias if bias is None else nn.Parameter(bias)
        launches(stock, patched, image(device, dtype), compare=assert_same_bits)


def test_autocast(device):
    stock, patched, _ = twins(Sum().to(device))
    with torch.autocast(device.type, torch.bfloat16):
        assert not launches(stock, patched, image(device, torch.float32))


def test_without_cudnn(cuda):
    stock, patched, _ = twins(Sum().to(cuda, torch.bfloat16))
    x = image(cuda, torch.bfloat16)
    assert launches(stock, patched, x)
    with torch.backends.cudnn.flags(enabled=False):
        assert not launches(stock, patched, x, compare=assert_same_bits)


def test_gradients(device):
    stock, patched, x, time = resnet(device, torch.float32)
    assert_same_gradients(patched, stock, x, time)
    for each in (stock, patched):
        each.requires_grad_(False).time_emb_proj.requires_grad_()
    ours, theirs = (each(x, time).square().sum() for each in (patched, stock))
    ours.backward(), theirs.backward()
    assert_close(patched.time_emb_proj.weight.grad, stock.time_emb_proj.weight.grad)


class Branches(Sum):
    def forward(self, x):
        h = self.conv(x)
        others = x.sin() * x.cos()
        return others + h


@pytest.mark.parametrize("trains_weights", [True, False])
def test_an_inputs_gradients_are_summed_in_the_stock_order(trains_weights):
    module = Branches().to(torch.bfloat16).requires_grad_(trains_weights)
    found = []
    for each in twins(module)[:2]:
        x = image("cpu", torch.bfloat16).requires_grad_()
        found += torch.autograd.grad(each(x).square().sum(), x)
    assert torch.equal(*found)


def test_a_frozen_model_fuses_with_autograd_on(device, dtype):
    stock, patched, _ = twins(Sum().to(device, dtype).requires_grad_(False))
    with Launches() as seen:
        assert_same_bits(patched(image(device, dtype)), stock(image(device, dtype)))
    assert seen.counts == {"biased_add": 1}
