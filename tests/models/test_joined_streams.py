"""Two streams of tokens write their queries, keys and values straight into the joined tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .compare import Launches, assert_same, assert_same_gradients, normal, twins
from .expressions import Parts, apply_rotary
from .specimens import WIDTH
from .tiny import diffusion

HEADS = 2
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)


class Joins(TorchFunctionMode):
    """Counts PyTorch's joins of tensors with heads along their tokens."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += func is torch.cat and result.dim() == 4 and kwargs.get("dim") in (1, 2)
        return result


class Norms(Parts):
    def forward(self, x, y):
        return torch.cat([self.norm(x), self.layer_norm(y)], dim=1)


class NormsOfTransposedHeads(Parts):
    """As SD3 writes it."""

    def forward(self, x, y):
        return torch.cat([self.norm(x.transpose(1, 2)), self.other_norm(y.transpose(1, 2))], dim=2)


class OneIsRotated(Parts):
    """As HunyuanVideo writes it."""

    def forward(self, x, y):
        cos, sin = x[0, :, :1].cos(), x[0, :, :1].sin()
        return torch.cat([apply_rotary(self.norm(x), cos, sin), self.other_norm(y)], dim=1)


class Values(Parts):
    def __init__(self, bias=True):
        super().__init__()
        self.to_v, self.add_v = (nn.Linear(WIDTH, HEADS * WIDTH, bias) for _ in range(2))

    def forward(self, x, y):
        value = self.to_v(x).unflatten(-1, (HEADS, -1))
        other = self.add_v(y).unflatten(-1, (HEADS, -1))
        return torch.cat([other, value], dim=1)


def _project(module, x, y):
    value = module.to_v(x)
    other = None
    if y is not None:
        other = module.add_v(y)
    return value, other


def _choose(module, x, y):
    if module.training:
        return module.to_v(x).cos(), module.add_v(y)
    return _project(module, x, y)


class ValuesFromHelpers(Values):
    """As FLUX writes it."""

    def forward(self, x, y):
        value, other = _choose(self, x, y)
        value = value.unflatten(-1, (HEADS, -1))
        if y is not None:
            value = torch.cat([other.unflatten(-1, (HEADS, -1)), value], dim=1)
        return value


class InputIsOverwritten(Values):
    def forward(self, x, y):
        x = x.clone()
        value, other = _project(self, x, y)
        x.zero_()
        return torch.cat(
            [other.unflatten(-1, (HEADS, -1)), value.unflatten(-1, (HEADS, -1))], dim=1
        )


def _project_without_autocast(module, x, y):
    with torch.autocast(x.device.type, enabled=False):
        value = module.to_v(x)
        other = module.add_v(y)
        return value, other


class HelperHasAMode(Values):
    def forward(self, x, y):
        value, other = _project_without_autocast(self, x, y)
        return torch.cat(
            [other.unflatten(-1, (HEADS, -1)), value.unflatten(-1, (HEADS, -1))], dim=1
        )


class NameTakesTwoItems(Values):
    def forward(self, x, y):
        value, value = _project(self, x, y)
        other = self.to_v(x).unflatten(-1, (HEADS, -1))
        return torch.cat([value.unflatten(-1, (HEADS, -1)), other], dim=1)


def streams(device, dtype=torch.bfloat16, samples=1, heads=(), tokens=(37, 8)):
    shapes = ((samples, count, *heads, WIDTH) for count in tokens)
    return [normal(*s, device=device, dtype=dtype, seed=i) for i, s in enumerate(shapes)]


def pair(module, x):
    return twins(module.to(x.device, x.dtype).eval())[:2]


@torch.no_grad()
def joins_with_stock_bits(stock, patched, *inputs):
    for scale in (1, 3):  # The second call repeats the plan.
        given = [x if x is None else x * scale for x in inputs]
        for_stock = copy.deepcopy(given)
        with Joins() as seen:
            ours = patched(*given)
        theirs = stock(*for_stock)
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()
    return seen.count


@each_dtype
@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (Norms, {"rmsnorm_out": 1, "layernorm_out": 1}),
        (NormsOfTransposedHeads, {"rmsnorm_out": 2}),
        (OneIsRotated, {"rmsnorm_rope_out": 1, "rmsnorm_out": 1}),
    ],
)
@torch.no_grad()
def test_norms_write_their_parts(cls, expected, dtype, device):
    inputs = streams(device, dtype, samples=2, heads=[HEADS])
    stock, patched = pair(cls(), inputs[0])
    patched(*inputs)
    with Launches() as seen, Joins() as joins:
        ours = patched(*inputs)
    assert_same(ours, stock(*inputs))
    assert (seen.counts, joins.count) == (expected, 0)


@pytest.mark.parametrize("cls", [Norms, OneIsRotated])
def test_gradients_of_norms(cls, device):
    inputs = streams(device, torch.float32, heads=[HEADS])
    stock, patched = pair(cls(), inputs[0])
    assert_same_gradients(patched, stock, *inputs)


@torch.no_grad()
def test_norms_whose_results_are_wider_than_their_inputs(device):
    inputs = streams(device, heads=[HEADS])
    stock, patched, _ = twins(NormsOfTransposedHeads().to(device))
    assert_same(patched(*inputs), stock(*inputs))


@each_dtype
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("cls", [Values, ValuesFromHelpers, NameTakesTwoItems])
def test_projections_write_their_parts(cls, bias, dtype, device):
    inputs = streams(device, dtype)
    assert joins_with_stock_bits(*pair(cls(bias), inputs[0]), *inputs) == 0


def test_projections_at_the_size_of_flux(cuda):
    module = Values()
    module.to_v, module.add_v = nn.Linear(3072, 3072), nn.Linear(3072, 3072)
    inputs = [normal(1, tokens, 3072, device=cuda, seed=tokens) for tokens in (4096, 77)]
    assert joins_with_stock_bits(*pair(module, inputs[0]), *inputs) == 0


def test_projections_that_cannot_write_a_part(device):
    x, y = streams(device)
    modules = pair(ValuesFromHelpers(), x)
    assert joins_with_stock_bits(*modules, *streams(device, samples=2)) == 1
    assert joins_with_stock_bits(*modules, x.mT.contiguous().mT, y) == 1
    assert joins_with_stock_bits(*modules, x[:, :0], y) == 1
    assert joins_with_stock_bits(*modules, y, x) == 1  # The second part would be misaligned.
    assert joins_with_stock_bits(*modules, x, None) == 0
    with torch.autocast(device.type, torch.float16):
        assert joins_with_stock_bits(*modules, x, y) == 1
    assert joins_with_stock_bits(*(module.train() for module in modules), x, y) == 1


def test_a_projection_does_not_wait_past_a_write_or_a_mode(device):
    inputs = streams(device, torch.float32)
    assert joins_with_stock_bits(*pair(InputIsOverwritten(), inputs[0]), *inputs) == 1
    with torch.autocast(device.type, torch.bfloat16):
        assert joins_with_stock_bits(*pair(HelperHasAMode(), inputs[0]), *inputs) == 1


def test_a_projection_with_a_hook_or_a_new_weight(device):
    inputs = streams(device)
    modules = pair(ValuesFromHelpers(), inputs[0])
    for module in modules:
        module.to_v.weight = nn.Parameter(module.to_v.weight.flip(0))
    assert joins_with_stock_bits(*modules, *inputs) == 0
    for module in modules:
        module.add_v.register_forward_hook(lambda _, args, y: args[0].neg_().mean() + y)
    assert joins_with_stock_bits(*(lambda x, m=m: m(x, x) for m in modules), inputs[1]) == 1


def test_gradients_of_projections(device):
    inputs = streams(device, torch.float32)
    stock, patched = pair(ValuesFromHelpers(), inputs[0])
    assert_same_gradients(patched, stock, *inputs)


@torch.no_grad()
def test_a_projection_of_the_wrong_width_raises_the_stock_error(device):
    x, y = streams(device)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pair(ValuesFromHelpers(), x)[1](x[..., 1:].contiguous(), y)


@pytest.mark.usefixtures("plain_backends")
@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("FluxTransformer2DModel", 0),
        ("QwenImageTransformer2DModel", 0),
        ("HunyuanVideoTransformer3DModel", 0),
        ("SD3Transformer2DModel", 1),  # Its joined values have the heads first.
    ],
)
@torch.no_grad()
def test_the_attention_of_real_models(name, left, device):
    attention = copy.deepcopy(diffusion.build(name).model.transformer_blocks[0].attn)
    stock, patched, _ = twins(attention.to(device))
    width = attention.to_v.in_features
    inputs = [normal(1, 16, width, device=device, dtype=torch.float32, seed=i) for i in (0, 1)]
    with Joins() as ours:
        actual = patched(*inputs)
    with Joins() as theirs:
        assert_same(actual, stock(*inputs))
    assert (ours.count, theirs.count) == (left, 3)


def _normalise(module, total, scale):
    if module.skips:
        return scale, scale
    y = module.layer_norm(total)
    return y, scale


class HelperMaySkipItsNorm(Parts):
    skips = False

    def forward(self, x, y):
        total = x + y
        normed, scale = _normalise(self, total, y)
        return normed * (1 + scale), total


@torch.no_grad()
def test_a_step_that_only_one_of_a_helpers_returns_has_taken(device):
    inputs = streams(device, tokens=(8, 8))
    stock, patched = pair(HelperMaySkipItsNorm(), inputs[0])
    for skips in (False, True):
        stock.skips = patched.skips = skips
        with Launches() as seen:
            assert_same(patched(*inputs), stock(*inputs))
        assert skips or seen.counts == {"modulated_norm": 1}
