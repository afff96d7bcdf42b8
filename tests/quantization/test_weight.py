"""A quantised layer's `weight`, for models and libraries that read it or write to it."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from models import zoo
from models.tiny import language
from torch import nn

import normkern as nk

from .formats import (
    IN,
    KINDS,
    OUT,
    assert_same_state,
    linear,
    relative_error,
    stored_weight,
    uneven,
)

BF16 = torch.bfloat16
MODES = [torch.no_grad, torch.enable_grad, torch.inference_mode]


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("mode", MODES)
def test_the_weight_reads_like_an_ordinary_one(kind, mode, device):
    layer = kind.layer(linear(device=device))
    expected = stored_weight(layer.state_dict(), kind.format).to(device, BF16)
    x, earlier, before = uneven(4, IN, device=device), layer.weight, snapshot(layer)
    with mode():
        for weight in (layer.weight, earlier):
            assert (weight.dtype, weight.shape, weight.device) == (BF16, (OUT, IN), x.device)
            assert torch.equal(F.linear(x, weight), F.linear(x, expected))
            assert torch.equal(weight.t(), expected.t())
            assert torch.equal(weight.T.reshape(-1), expected.T.reshape(-1))
            assert torch.equal(weight.chunk(2)[1][3], expected[OUT // 2 + 3])
            assert torch.equal(weight.T[16:32].float().mul_(2), 2 * expected.T[16:32])
    assert_same_state(layer.state_dict(), before)


def test_the_weight_leaves_pytorch():
    weight = nk.QuantizedLinear(linear(torch.float32), nk.FP8()).weight
    expected = weight.clone()
    assert torch.equal(torch.tensor(weight.numpy()), expected)
    assert torch.equal(torch.tensor(weight.detach().cpu()[3:].numpy()), expected[3:])
    assert weight.tolist() == expected.tolist()
    assert torch.equal(copy.deepcopy(weight), expected)


WRITES = [
    "layer.weight.div_(2)",
    "layer.weight[3] = 0",
    "layer.weight.data += x",
    "layer.weight.data = x",
    "layer.weight.data.copy_(x)",
    "layer.weight.t()[16:].mul_(2)",
    "torch._foreach_mul_([layer.weight[:16], layer.weight[16:]], 2)",
    "torch.add(x, x, out=layer.weight.data)",
    "layer.weight = torch.nn.Parameter(x)",
    "layer.weight = torch.nn.Parameter(x[:32])",
    "old = layer.weight; layer.weight = torch.nn.Parameter(x); layer.weight = old",
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_quantises_the_weight_again(kind, write, device):
    layer, x = kind.layer(linear(device=device, bias=False)), uneven(OUT, IN, device=device) / 32
    plain = nn.Linear(IN, OUT, bias=False, device=device)
    plain.weight.copy_(layer.quantized_weight.dequantize())
    exec(write, {"torch": torch, "layer": layer, "x": x})
    exec(write, {"torch": torch, "layer": plain, "x": x.float()})
    plain.out_features = len(plain.weight)
    error = relative_error(layer.quantized_weight.dequantize(), plain.weight)
    fresh = relative_error(kind.layer(plain).quantized_weight.dequantize(), plain.weight)
    assert error <= 1.1 * fresh + 1e-6
    assert layer(x).shape == (OUT, plain.out_features)


def between_two_calls(write):
    names = {"torch": torch}
    exec(f"def run(layer, x):\n before = layer(x)\n {write}\n return before, layer(x)", names)
    return names["run"]


def assert_compiled_write_is_the_eager_one(kind, write, device, **options):
    layer, x = kind.layer(linear(device=device, bias=False)), uneven(OUT, IN, device=device) / 32
    twin, run = copy.deepcopy(layer), between_two_calls(write)
    torch.compiler.reset()
    for actual, expected in zip(torch.compile(run, **options)(layer, x), run(twin, x)):
        assert relative_error(actual, expected) < 2**-8
    assert relative_error(layer.weight, twin.weight) < 1e-6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "write", [*WRITES, "old = layer.weight; torch._dynamo.graph_break(); old.mul_(2)"]
)
def test_a_compiled_write_quantises_the_weight_again(write, device):
    kind = KINDS["fp8_weight_only"]
    assert_compiled_write_is_the_eager_one(kind, write, device, backend="aot_eager")


def test_a_write_in_place_does_not_break_a_graph(kind, device):
    write = "layer.weight.data[3:].div_(2)"
    assert_compiled_write_is_the_eager_one(kind, write, device, backend="aot_eager", fullgraph=True)


def test_inductor_keeps_a_write(device):
    kind, write = KINDS["fp8_weight_only"], "layer.weight.div_(2)"
    assert_compiled_write_is_the_eager_one(kind, write, device, fullgraph=True)


@pytest.mark.filterwarnings("ignore")
def test_a_write_to_a_view_that_a_graph_returned_is_refused():
    layer = nk.QuantizedLinear(linear(), nk.FP8())
    torch.compiler.reset()
    view = torch.compile(lambda: layer.weight.mul_(2)[3:], backend="aot_eager")()
    assert torch.equal(view, layer.weight[3:])
    with pytest.raises(RuntimeError, match="Read the layer's weight again"):
        view.zero_()


class Running(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_reads_the_weight(strict):
    def multiply(layer, x):
        return F.linear(x.to(layer.weight.dtype), layer.weight) + x @ layer.weight.detach().T

    module, x = Running(nk.QuantizedLinear(linear(), nk.NVFP4()), multiply), uneven(4, IN)
    program = torch.export.export(module, (uneven(4, IN),), strict=strict)
    torch.export.save(program, io.BytesIO())
    assert torch.equal(program.module()(x), module(x))


@pytest.mark.parametrize("write", WRITES[:8])
def test_export_refuses_a_write(write):
    module = Running(nk.QuantizedLinear(linear(), nk.FP8()), between_two_calls(write))
    with pytest.raises(RuntimeError, match="cannot record a write to a quantised weight"):
        torch.export.export(module, (uneven(OUT, IN),))


# After these, a Parameter that was read earlier is still the layer's.
MOVES = [
    "layer.half()",
    "layer.to(elsewhere)",
    "layer.to(elsewhere).to(x.device, torch.float32)",
    "layer.weight.data = x",
    "old.data = x.float()",
    "layer.load_state_dict(other.state_dict())",
    "layer.weight = other.weight; layer.weight = old",
    "state = other.state_dict(); del state['weight']; layer.load_state_dict(state, False, True); "
    "layer.weight = old",
]


@pytest.mark.parametrize("move", MOVES)
def test_a_weight_that_was_read_earlier_follows_its_layer(kind, move, device):
    layer, other = (kind.layer(linear(device=device)) for _ in range(2))
    old, x = layer.weight, uneven(OUT, IN, device=device)
    exec(move, {**locals(), "torch": torch, "elsewhere": "cpu"})
    assert (old.dtype, old.device) == (layer.dtype, layer.weight.device)
    assert torch.equal(old, layer.weight)
    expected = layer.quantized_weight.dequantize() / 2
    old.div_(2)
    assert relative_error(layer.quantized_weight.dequantize(), expected) < 1e-6


def test_a_weight_that_was_read_earlier_follows_a_change_of_weight_only():
    model = nn.Sequential(linear())
    nk.quantize_model(model, nk.FP8(group_size=128))
    old = model[0].weight
    nk.quantize_model(model, nk.FP8(group_size=128), weight_only=True)
    expected = old / 2
    old.div_(2)
    assert torch.equal(model[0].weight, expected)


@pytest.mark.parametrize(
    "change",
    [
        "layer.weight = torch.nn.Parameter(x)",
        "layer.load_state_dict(other.state_dict(), assign=True)",
        "layer.load_state_dict({'weight_scale': other.weight_scale}, strict=False, assign=True)",
        "layer.to('meta')",
        "old = old.data; layer.weight.data = x",
        "layer.weight = x; old = old[:]",
    ],
)
@pytest.mark.parametrize("write", ["old.mul_(2)", "old.data[3] = 0", "old.data = x"])
def test_a_write_to_a_weight_that_was_replaced_is_refused(write, change):
    layer, other = (nk.QuantizedLinear(linear(), nk.NVFP4()) for _ in range(2))
    names = {
        "torch": torch,
        "layer": layer,
        "other": other,
        "old": layer.weight,
        "x": uneven(OUT, IN),
    }
    before = layer.weight.clone()
    exec(change, names)
    with pytest.raises(RuntimeError, match=r"Read the layer's weight again|a view of"):
        exec(write, names)
    assert torch.equal(names["old"], before)


def test_a_power_of_two_changes_the_weight_exactly(kind):
    layer = kind.layer(linear())
    expected = layer.quantized_weight.dequantize() / 4
    layer.weight.div_(4)
    assert relative_error(layer.quantized_weight.dequantize(), expected) < 1e-6


@pytest.mark.parametrize(
    ("write", "error"),
    [
        ("layer.weight.t_()", RuntimeError),
        ("layer.weight.view(torch.int16)", RuntimeError),
        ("layer.weight.t().data = x.t()", RuntimeError),
        ("layer.weight.numpy()[0] = 0", ValueError),
        ("layer.weight = x[:, :24]", ValueError),
        ("layer.weight = x[0]", ValueError),
    ],
)
def test_a_write_that_cannot_be_served_changes_nothing(write, error):
    layer = nk.QuantizedLinear(linear(torch.float32), nk.FP8())
    before = snapshot(layer)
    with pytest.raises(error):
        exec(write, {"torch": torch, "layer": layer, "x": uneven(OUT, IN)})
    assert_same_state(layer.state_dict(), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", [nk.FP8(), nk.NVFP4()], ids=["fp8", "nvfp4"])
def test_rwkv_which_divides_its_weights(format, device):
    model = language.build("RwkvForCausalLM", rescale_every=1).model.to(device)
    model.train()(zoo.tokens(device) % 16)  # This undoes any rescaling.
    twin = copy.deepcopy(model)
    for name in nk.quantize_model(model, format, weight_only=True).quantized:
        twin.get_submodule(name).weight.copy_(model.get_submodule(name).weight)
    actual, expected = (each.eval()(zoo.tokens(device) % 16).logits for each in (model, twin))
    assert model.rwkv.layers_are_rescaled
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_rwkv_divides_its_weights_when_it_is_compiled(backend):
    model, tokens = language.build("RwkvForCausalLM", rescale_every=1).model, zoo.tokens("cpu") % 16
    model.train()(tokens)
    nk.quantize_model(model, nk.FP8(), weight_only=True)
    expected = copy.deepcopy(model).eval()(tokens[:, :2]).logits
    assert not model.rwkv.layers_are_rescaled
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), backend=backend, fullgraph=True)
    for _ in range(2):
        assert relative_error(compiled(tokens[:, :2]).logits, expected) < 1e-4


def adapter(method):
    peft, targets = pytest.importorskip("peft"), ["v_proj", "down_proj"]
    if method == "ia3":
        options = {"feedforward_modules": ["down_proj"], "init_ia3_weights": False}
        return peft.IA3Config(target_modules=targets, **options)
    if method == "lokr":
        return peft.LoKrConfig(target_modules=targets, init_weights=False)
    return peft.LoraConfig(r=16, target_modules=targets, init_lora_weights=False)


@pytest.mark.parametrize("method", ["lora", "lokr", "ia3"])
def test_an_adapter_unloads_without_a_trace(method):
    model = zoo.qwen3().eval()
    nk.quantize_model(model, nk.NVFP4())
    before, expected = snapshot(model), zoo.run_text(model)
    model = pytest.importorskip("peft").get_peft_model(model, adapter(method)).unload()
    assert_same_state(model.state_dict(), before)
    assert torch.equal(zoo.run_text(model), expected)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", ["lora", "lokr", "ia3"])
def test_an_adapter_merges(method, safe_merge):
    model = zoo.qwen3().eval()
    nk.quantize_model(model, nk.FP8(), weight_only=True)
    unadapted = zoo.run_text(model)
    model = pytest.importorskip("peft").get_peft_model(model, adapter(method))
    expected = zoo.run_text(model)
    model = model.merge_and_unload(safe_merge=safe_merge)
    assert type(model.model.layers[0].mlp.down_proj) is nk.QuantizedLinear
    assert relative_error(zoo.run_text(model), expected) < relative_error(unadapted, expected) / 4


def test_flux_fuses_a_lora(fp8, device):
    model, peft = zoo.flux().to(device).eval(), pytest.importorskip("peft")
    nk.quantize_model(model, fp8)
    unadapted = zoo.run_flux(model)
    config = peft.LoraConfig(lora_alpha=64, target_modules=["to_v"], init_lora_weights=False)
    model.add_adapter(config)
    expected = zoo.run_flux(model)
    model.fuse_lora()
    model.unload_lora()
    assert type(model.transformer_blocks[0].attn.to_v) is nk.QuantizedLinear
    assert relative_error(zoo.run_flux(model), expected) < relative_error(unadapted, expected) / 4


def test_a_layer_made_in_inference_mode_works_outside_it(kind, device):
    plain, x = linear(device=device), uneven(4, IN, device=device).requires_grad_()
    with torch.inference_mode():
        layer = kind.layer(plain)
        layer.weight.mul_(2)
    layer.weight.div_(2)
    with torch.enable_grad():
        layer(x).sum().backward()
    assert relative_error(x.grad[0], layer.quantized_weight.dequantize().sum(0)) < 0.01


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_plain_pickle_loads_again(kind, device):
    layer, x = kind.layer(linear(device=device)), uneven(4, IN, device=device)
    loaded = pickle.loads(pickle.dumps(layer))
    assert_same_state(loaded.state_dict(), layer.state_dict())
    assert torch.equal(loaded(x), layer(x))
