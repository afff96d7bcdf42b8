"""GroupNorm and the RMS norms over channels, alone and with the SiLU after them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import normkern as nk

from .compare import (
    Launches,
    assert_same,
    assert_same_gradients,
    check_call,
    normal,
    relative_error,
    twins,
)
from .parity import Twins

CHANNELS = 48
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class WideGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return F.group_norm(
            x.float(), self.num_groups, self.weight.float(), self.bias.float(), self.eps
        ).type(x.dtype)


class UnitLength(nn.Module):
    def __init__(self, widens):
        super().__init__()
        self.widens, self.scale = widens, CHANNELS**0.5
        self.gamma = nn.Parameter(torch.ones(CHANNELS, 1, 1))
        self.beta = nn.Parameter(torch.zeros(CHANNELS, 1, 1))

    def forward(self, x):
        unit = F.normalize(x.float() if self.widens else x, dim=1).to(x.dtype)
        return unit * self.scale * self.gamma + self.beta


class PixelNorm(nn.Module):
    def forward(self, x):
        return (x * torch.rsqrt(x.float().square().mean(1, keepdim=True) + 1e-8)).to(x.dtype)


NORMS = {
    "groups": lambda: nn.GroupNorm(6, CHANNELS, eps=1e-6),
    "groups without parameters": lambda: nn.GroupNorm(4, CHANNELS, affine=False),
    "groups in fp32": lambda: WideGroupNorm(3, CHANNELS),
    "length": lambda: UnitLength(widens=True),
    "narrow length": lambda: UnitLength(widens=False),
    "pixels": PixelNorm,
}


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.act = norm, nn.SiLU()
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)

    def forward(self, x, scale=None):
        x = self.norm(x)
        if scale is not None:
            x = x * scale
        return self.act(x)


def image(device, dtype=torch.bfloat16, **options):
    return normal(2, CHANNELS, 9, 16, device=device, dtype=dtype, **options)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NORMS)
@torch.no_grad()
def test_alone_and_with_silu(name, dtype, device):
    stock, patched, report = twins(Block(NORMS[name]()).to(device, dtype))
    assert "norm" in report.patched and report.patched[""] == "fused silu(norm(x))"
    for x in (
        image(device, dtype),
        image(device, dtype, scale=2e-3),
        channels_last(image(device, dtype)),
    ):
        check_call(stock.norm, patched.norm, x, launches=1)
        check_call(stock, patched, x, launches=1)
        check_call(stock, patched, x, 2 * x, launches=1)


@torch.no_grad()
def test_the_silu_runs_in_the_kernel(device):
    _, patched, _ = twins(Block(NORMS["groups"]()).to(device))
    patched(x := image(device, torch.float32))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        patched(x)
    outermost = [event.name for event in profile.events() if event.cpu_parent is None]
    assert [name.rpartition("::")[2] for name in outermost] == ["groupnorm"]


@pytest.mark.parametrize("name", NORMS)
def test_gradients(name, device):
    stock, patched, _ = twins(Block(NORMS[name]()).to(device))
    x = image(device, torch.float32)
    assert_same_gradients(patched, stock, x)
    with Launches() as seen:
        patched(x.requires_grad_())
    assert seen.total == ("groups" in name)


@torch.no_grad()
def test_autocast(device):
    stock, patched, _ = twins(Block(NORMS["groups"]()).to(device))
    with torch.autocast(device.type, torch.bfloat16):
        check_call(stock, patched, image(device), launches=1)


@torch.no_grad()
def test_a_model_that_is_made_channels_last_stays_so(device):
    stock, patched, _ = twins(Block(NORMS["groups"]()).to(device, torch.bfloat16))
    x = channels_last(image(device))
    for model in (copy.deepcopy(patched), patched):
        model.to(memory_format=torch.channels_last)
        assert_same(model(x), channels_last(stock(x)))


@torch.no_grad()
def test_a_changed_setting_is_honoured(device):
    stock, patched, _ = twins(NORMS["groups"]().to(device, torch.bfloat16))
    for module in (stock, patched):
        module.num_groups, module.eps = 2, 0.5
    check_call(stock, patched, image(device), launches=1)


class EachChannelAlone(nn.Module):
    """Given as many channels as it has groups, it is a GroupNorm. It takes any other number too."""

    def __init__(self):
        super().__init__()
        self.groups = CHANNELS

    def forward(self, x):
        return F.group_norm(x, x.shape[1], eps=1e-5)


@pytest.mark.parametrize(
    ("make", "channels"),
    [
        (EachChannelAlone, 7),
        (EachChannelAlone, 2 * CHANNELS),
        (NORMS["length"], 1),  # Its parameters broadcast.
    ],
)
@torch.no_grad()
def test_a_number_of_channels_that_the_formula_does_not_fit(make, channels, device):
    stock, patched, _ = twins(make().to(device))
    check_call(stock, patched, image(device, torch.float32), launches=1)
    x = normal(2, channels, 9, 16, device=device, dtype=torch.float32)
    check_call(stock, patched, x, launches=0)


def test_unpatch_leaves_nothing():
    stock, patched, _ = twins(Block(NORMS["groups"]()))
    nk.unpatch(patched)
    assert vars(patched.norm).keys() == vars(stock.norm).keys()


class MovedChannels(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.act = norm, nn.SiLU()

    def forward(self, x):
        return self.act(self.norm(x.movedim(1, -1)).movedim(-1, 1))


@pytest.mark.parametrize("kind", ["channel_rmsnorm", "layernorm"])
@torch.no_grad()
def test_an_ordinary_norm_of_a_view(kind, device):
    normalization = pytest.importorskip("diffusers.models.normalization")
    norm = nn.LayerNorm(CHANNELS) if kind == "layernorm" else normalization.RMSNorm(CHANNELS, 1e-8)
    stock, patched, _ = twins(MovedChannels(norm).to(device, torch.bfloat16))
    x = normal(2, CHANNELS, 5, 4, 6, device=device)
    with Launches() as seen:
        assert_same(patched(x), stock(x))
    assert seen.counts == {kind: 1}


def tiny_twins(name, device, **changes):
    from .tiny import autoencoders  # It skips whoever imports it, if diffusers is missing.

    return Twins(autoencoders.build(name, **changes), device)


TILES = {
    "tile_sample_min_height": 8,
    "tile_sample_min_width": 8,
    "tile_sample_stride_height": 4,
    "tile_sample_stride_width": 4,
}
# The shape of the latents, and the arguments of `enable_tiling`.
DECODERS = {
    "AutoencoderKL": ((2, 4, 7, 6), {}),
    "AutoencoderKLWan": ((2, 4, 2, 3, 3), TILES),
}


@pytest.mark.usefixtures("plain_backends")
@pytest.mark.parametrize("way", ["tiled", "sliced"])
@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
@sdpa_kernel(SDPBackend.MATH)  # On a GPU the other kernels refuse a tile of one pixel.
def test_decoding_in_parts(name, way, device):
    shape, tiles = DECODERS[name]
    pair = tiny_twins(name, device)
    stock, patched = pair.stock, pair.patched
    latents = normal(*shape, device=device, dtype=torch.float32)
    with Launches() as whole:
        patched.decode(latents)
    for vae in (stock, patched):
        vae.enable_tiling(**tiles) if way == "tiled" else vae.enable_slicing()
    with Launches() as parts:
        actual = patched.decode(latents).sample
    norms = [sum(n for op, n in seen.counts.items() if "norm" in op) for seen in (whole, parts)]
    assert norms[1] >= 2 * norms[0] > 0
    assert relative_error(actual, stock.decode(latents).sample) < 2e-5


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ["AutoencoderKL", "UNet2DConditionModel"])
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # Only cuDNN keeps that layout.
def test_every_convolution_of_a_channels_last_model_gets_that_layout(name, grad, device):
    pair = tiny_twins(name, device)
    for model in (pair.stock, pair.patched):
        model.to(memory_format=torch.channels_last)
    arguments, is_channels_last = pair.tiny.arguments(pair.stock), {}
    for key, module in pair.patched.named_modules():
        # Diffusers itself makes the input of `proj_out` contiguous.
        if isinstance(module, nn.Conv2d) and not key.endswith("proj_out"):
            module.register_forward_pre_hook(
                lambda _, args, key=key: is_channels_last.update({key: args[0].stride(1) == 1})
            )
    with torch.set_grad_enabled(grad), Launches() as seen:
        expected = pair.stock(**arguments).sample
        actual = pair.patched(**arguments | {"sample": channels_last(arguments["sample"])}).sample
    assert seen.counts["groupnorm"] == sum(type(m) is nn.GroupNorm for m in pair.stock.modules())
    assert is_channels_last and [key for key, is_so in is_channels_last.items() if not is_so] == []
    assert relative_error(actual, expected) < 2e-5


def test_a_copy_needs_no_convolution_of_the_original(device):
    stock, patched, _ = twins(Block(NORMS["groups"]()).to(device))
    patched.conv = nn.Conv2d(CHANNELS, 3, 3)
    check_call(stock, copy.deepcopy(patched), image(device, torch.float32), launches=1)


class ContiguousGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps).contiguous()


def test_a_norm_that_asks_for_a_contiguous_result_gets_one(device):
    block = Block(ContiguousGroupNorm(6, CHANNELS)).to(device, memory_format=torch.channels_last)
    stock, patched, _ = twins(block)
    x = channels_last(image(device, torch.float32))
    assert_same(patched(x).view(2, -1), stock(x).view(2, -1))


def test_a_norm_leaves_a_parametrised_convolution_alone(device):
    """In training, each read of a weight under `spectral_norm` takes a step of its iteration."""
    block = Block(ContiguousGroupNorm(6, CHANNELS)).to(device)
    nn.utils.parametrizations.spectral_norm(block.conv)
    stock, patched, _ = twins(block)
    for model in (stock, patched):
        model(channels_last(image(device, torch.float32)))
    torch.testing.assert_close(patched.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_the_result_is_no_view(device):
    """Autograd would refuse to record a write to a view that was made under `no_grad`."""
    stock, patched, _ = twins(Block(PixelNorm()).to(device))
    found = []
    for model in (patched, stock):
        with torch.no_grad():
            y = model(image(device, torch.float32))
        gain = torch.ones((), device=device, requires_grad=True)
        found.append(torch.autograd.grad(y.mul_(gain).sum(), gain))
    assert_same(*found)


class UnbiasedNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma, self.groups = nn.Parameter(torch.ones(channels, 1, 1)), 1

    def forward(self, x):
        centered = x - x.mean((1, 2, 3), keepdim=True)
        return centered / torch.sqrt(x.var((1, 2, 3), keepdim=True) + 1e-5) * self.gamma


def test_an_unbiased_variance_is_not_taken_for_the_biased_one(device):
    stock, patched, _ = twins(UnbiasedNorm(4096).to(device))
    x = normal(2, 4096, 1, 2, device=device, dtype=torch.float32)
    assert_same(patched(x), stock(x))


@torch.no_grad()
def test_an_input_that_is_the_same_at_every_pixel(device):
    stock, patched, _ = twins(PixelNorm())
    x = normal(2, CHANNELS, 1, 1, device=device).expand(-1, -1, 4, 5)
    assert_same(patched(x), stock(x))
