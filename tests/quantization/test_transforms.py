"""A layer under `functional_call`, `vmap` and `torch.jit.trace`."""

import io

import pytest
import torch
from models import zoo
from torch import nn
from torch.func import functional_call, stack_module_state

import normkern as nk

from .formats import IN, KINDS, OUT, assert_rounds, assert_same_state, linear, uneven

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit")

needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs torch.jit.trace")


@pytest.mark.parametrize("count", [4, 40])
@pytest.mark.parametrize("source", ["state dict", "buffers"])
def test_a_functional_call_uses_what_it_is_given_and_leaves_the_layer(kind, source, count, device):
    layer, other = (kind.layer(linear(device=device)) for _ in range(2))
    x, tensors = uneven(count, IN, device=device), other.state_dict()
    if source == "buffers":
        tensors = {**dict(other.named_buffers()), "bias": other.bias}
    before, buffers = layer(x), dict(layer.named_buffers())
    assert torch.equal(functional_call(layer, tensors, x), other(x))
    assert torch.equal(layer(x), before)
    assert all(a is b for a, b in zip(layer.buffers(), buffers.values()))
    assert dict(layer.named_buffers()).keys() == buffers.keys()


def test_a_functional_call_may_give_one_entry():
    layer, x = nk.QuantizedLinear(linear(bias=False), nk.NVFP4()), uneven(4, IN)
    doubled = {"weight_scale": 2 * layer.weight_scale}
    assert torch.equal(functional_call(layer, doubled, x), 2 * layer(x))


def test_a_model_that_reads_the_weight_sees_the_given_one():
    model, other = (nn.Sequential(nk.QuantizedLinear(linear(), nk.MXFP4())) for _ in range(2))
    model.forward = lambda: model[0].weight.clone()
    assert torch.equal(functional_call(model, other.state_dict(), ()), other[0].weight)


def test_a_functional_call_refuses_16_bit_weights(kind):
    layer, x = kind.layer(linear()), uneven(4, IN)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with pytest.raises(ValueError, match="the state dict is not"):
        functional_call(layer, linear().state_dict(), x)
    assert_same_state(layer.state_dict(), before)


@pytest.mark.parametrize("name", ["fp8", "nvfp4_weight_only"])
def test_a_compiled_functional_call(name):
    layer, other, x = KINDS[name].layer(linear()), KINDS[name].layer(linear()), uneven(4, IN)
    before = layer(x)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: functional_call(layer, *args), backend="aot_eager")
    assert torch.equal(compiled(other.state_dict(), x), other(x))
    assert torch.equal(layer(x), before)


def test_a_whole_model_takes_another_state_dict(kind, device):
    model, other = (zoo.qwen3(num_hidden_layers=1).to(device).bfloat16().eval() for _ in range(2))
    for each in (model, other):
        kind.quantize(each)
    tokens = zoo.tokens(device)
    assert torch.equal(
        functional_call(model, other.state_dict(), tokens).logits, other(tokens).logits
    )


@pytest.mark.parametrize("count", [3, 40])
def test_vmap_over_inputs(kind, count, device):
    layer, x = kind.layer(linear(device=device)), uneven(count, 2, IN, device=device)
    expected = torch.stack([layer(rows) for rows in x.unbind(1)])
    assert torch.equal(torch.vmap(layer, in_dims=1)(x), expected)


def test_gradients_pass_through_vmap(kind, device):
    layer, x = kind.layer(linear(device=device)), uneven(2, 3, IN, device=device).requires_grad_()
    grad = uneven(2, 3, OUT, device=device)
    with torch.enable_grad():
        actual, expected = (
            torch.autograd.grad(call(x), (x, layer.bias), grad)
            for call in (torch.vmap(layer), layer)
        )
    for ours, theirs in zip(actual, expected):
        assert_rounds(ours, theirs)


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_weight_only"])
def test_vmap_over_layers(name):
    layers, x = [KINDS[name].layer(linear()) for _ in range(3)], uneven(4, IN)
    actual = torch.vmap(lambda state: functional_call(layers[0], state, x))(
        stack_module_state(layers)
    )
    assert torch.equal(actual, torch.stack([layer(x) for layer in layers]))


def test_vmap_over_a_patched_block(fp8, device):
    model = zoo.qwen3(num_hidden_layers=1).to(device).bfloat16().eval()
    nk.quantize_model(model, fp8)
    mlp = model.model.layers[0].mlp
    x = uneven(2, 5, mlp.up_proj.in_features, device=device)
    assert torch.equal(torch.vmap(mlp)(x), torch.stack([mlp(rows) for rows in x]))


@needs_trace
def test_a_trace_serves_any_length(kind, device):
    layer = kind.layer(linear(device=device)).requires_grad_(False)
    traced = torch.jit.trace(lambda x: layer(x), uneven(4, IN, device=device))
    for count in (4, 3, 41):
        x = uneven(count, IN, device=device)
        assert torch.equal(traced(x), layer(x))


@needs_trace
def test_a_traced_module_can_be_saved(kind, device):
    layer, x = kind.layer(linear(device=device)), uneven(41, IN, device=device)
    traced = torch.jit.trace(layer, uneven(4, IN, device=device))
    torch.jit.save(traced, io.BytesIO())
    assert torch.equal(traced(x), layer(x))
