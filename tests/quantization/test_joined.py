"""A few rows go through Q, K and V in one launch, and through gate, up and activation in one."""

import copy

import pytest
import torch
from models import zoo
from models.compare import Launches, assert_same, randomised
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkern as nk
from normkern.patching import slots

from .formats import IN, KINDS, uneven

NVFP4 = KINDS["nvfp4_weight_only"]


class Projections(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(IN, 144), nn.Linear(IN, 16, False), nn.Linear(IN, 272)
        self.between = between

    def forward(self, x):
        q = self.q(x).unsqueeze(0)
        if self.between is not None:
            self.between(self, x)
        return q, self.k(x), self.v(x)


class Mlp(nn.Module):
    def __init__(self, activation=nn.SiLU, inner=144):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(IN, inner), nn.Linear(IN, inner, bias=False)
        self.activation = activation()

    def forward(self, x):
        return self.activation(self.gate_proj(x)) * self.up_proj(x)


class MlpOfTwoInputs(Mlp):
    def forward(self, x, y):
        return self.activation(self.gate_proj(x)) * self.up_proj(y)


class Reassigning(Projections):
    def forward(self, x):
        q = self.q(x)
        x = 2 * x
        return q, self.k(x), self.v(x)


class Conditional(Projections):
    def forward(self, x):
        q = self.q(x)
        if self.between:
            return q, self.k(x)
        return q, self.v(x) if self.between else x


def twins(module, kind, device, dtype=torch.bfloat16):
    """The second calls its layers one by one."""
    joined = randomised(module).to(device, dtype)
    separate = copy.deepcopy(joined)
    report, _ = kind.quantize(joined), kind.quantize(separate)
    slots.remove(separate)
    return joined, separate, report


def launches(joined, separate, *inputs):
    for _ in range(2):
        copies = copy.deepcopy(inputs), copy.deepcopy(inputs)
        with Launches() as seen:
            actual = joined(*copies[0])
        assert_same(actual, separate(*copies[1]))
    return dict(seen.counts)


@pytest.mark.parametrize("rows", [1, 9, 16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_layers_that_read_one_input_share_a_launch(rows, dtype, kind, device):
    joined, separate, report = twins(Projections(), kind, device, dtype)
    counts = launches(joined, separate, uneven(rows, IN, dtype=dtype, device=device))
    if kind.weight_only or kind.format == nk.FP8():
        assert counts == {"joined_linear": 1, **({} if kind.weight_only else {"quantize": 1})}
        assert "q, k, v in one launch" in repr(report)
    else:
        assert "joined_linear" not in counts


@pytest.mark.parametrize("inner", [24, 144, 4112])
@pytest.mark.parametrize(("rows", "activation"), [(1, nn.SiLU), (9, nn.GELU), (16, nn.SiLU)])
@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.weight_only])
def test_gate_up_and_activation_share_a_launch(inner, rows, activation, name, device):
    joined, separate, _ = twins(Mlp(activation, inner), KINDS[name], device)
    assert launches(joined, separate, uneven(rows, IN, device=device)) == {"gated_linear": 1}


def test_a_decoder_layer_has_four_products_for_a_token(device):
    model = zoo.llama().to(device, torch.bfloat16)
    NVFP4.quantize(model)
    token = torch.tensor([[1]], device=device)
    model(token)
    with Launches() as seen:
        model(token)
    layers = zoo.TEXT["num_hidden_layers"]
    products = {name: count / layers for name, count in seen.counts.items() if "linear" in name}
    assert products == {"joined_linear": 1, "gated_linear": 1, "quantized_linear": 2}


def test_many_rows_take_each_layers_own_kernel(device):
    x = uneven(17, IN, device=device)
    assert launches(*twins(Projections(), NVFP4, device)[:2], x) == {"quantized_linear": 3}
    counts = launches(*twins(Mlp(), NVFP4, device)[:2], x)
    assert counts == {"quantized_linear": 2, "act_and_mul": 1}


def test_a_gate_and_up_with_different_inputs(device):
    joined, separate, _ = twins(MlpOfTwoInputs(), NVFP4, device)
    x, y = (uneven(2, IN, device=device) for _ in range(2))
    assert launches(joined, separate, x, x) == {"gated_linear": 1}
    assert launches(joined, separate, x, y) == {"quantized_linear": 2, "act_and_mul": 1}


def double_the_input(_, x):
    x.data.mul_(2)


def zero_a_weight(module, _):
    module.k.weight.zero_()


def swap_layers(module, _):
    module.k, module.v = module.v, module.k


@pytest.mark.parametrize("between", [double_the_input, zero_a_weight, swap_layers])
@pytest.mark.parametrize("name", ["fp8", "nvfp4_weight_only"])
def test_code_between_the_calls_takes_effect(between, name, fp8, device):
    joined, separate, _ = twins(Projections(between), KINDS[name], device)
    assert launches(joined, separate, uneven(2, IN, device=device))["quantized_linear"] == 2


def test_only_calls_that_are_certain_and_read_one_value_are_joined(device):
    x = uneven(2, IN, device=device)
    counts = launches(*twins(Reassigning(), NVFP4, device)[:2], x)
    assert counts == {"quantized_linear": 1, "joined_linear": 1}
    assert launches(*twins(Conditional(), NVFP4, device)[:2], x) == {"quantized_linear": 1}


@pytest.mark.parametrize(
    ("cls", "name"), [(Projections, "k"), (Mlp, "gate_proj"), (Mlp, "up_proj")]
)
def test_a_layer_with_a_hook_is_called(cls, name, device):
    joined, separate, _ = twins(cls(), NVFP4, device)
    for model in (joined, separate):
        model.get_submodule(name).register_forward_hook(lambda _, args, result: -result)
    counts = launches(joined, separate, uneven(2, IN, device=device))
    assert counts.keys() <= {"quantized_linear", "act_and_mul"}


@pytest.mark.parametrize("cls", [Projections, Mlp])
def test_a_layer_in_another_format_autocast_and_other_weights(cls, device):
    joined, separate, _ = twins(cls(), NVFP4, device, torch.float32)
    x = uneven(2, IN, device=device, dtype=torch.float32)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        launches(joined, separate, x)
    other = twins(cls(), NVFP4, device, torch.float32)[1]
    state = other.state_dict()
    assert_same(torch.func.functional_call(joined, state, (x,)), other(x))
    name, last = list(other.named_children())[1]
    plain = nn.Linear(IN, last.out_features, device=device)
    for model in (joined, separate):
        setattr(model, name, nk.QuantizedLinear(plain, nk.MXFP4()))
    launches(joined, separate, x)


@pytest.mark.parametrize("cls", [Projections, Mlp])
def test_a_wrong_width_raises_the_layers_error(cls, device):
    joined, _, _ = twins(cls(), NVFP4, device)
    with pytest.raises(ValueError, match="width"):
        joined(uneven(2, IN - 32, device=device))


@pytest.mark.parametrize("hooked_pass", [None, "first", "repeated"])
@pytest.mark.parametrize(
    ("cls", "name"), [(Projections, "k"), (Mlp, "gate_proj"), (Mlp, "up_proj")]
)
@torch.enable_grad()
def test_gradients_through_a_checkpoint(cls, name, hooked_pass, device):
    x, gradients = uneven(2, IN, device=device, dtype=torch.float32).requires_grad_(), []
    for model in twins(cls(), NVFP4, device, torch.float32)[:2]:
        layer = model.get_submodule(name)
        hook = layer.register_forward_hook(lambda *_: None) if hooked_pass == "first" else None
        results = checkpoint(model, x, use_reentrant=False)
        if hook is not None:
            hook.remove()
        elif hooked_pass:
            layer.register_forward_hook(lambda *_: None)
        gradients += torch.autograd.grad(sum(each.square().sum() for each in results), x)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)
