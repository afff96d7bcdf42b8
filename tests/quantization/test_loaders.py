"""Other libraries' ways to save, load, offload and cast a model."""

import copy
import io

import pytest
import torch
from accelerate import cpu_offload, init_empty_weights, load_checkpoint_in_model
from models import zoo
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

import normkern as nk

from .formats import IN, assert_same_state, linear, relative_error, uneven

BF16 = torch.bfloat16


def quantized_qwen3(kind):
    model = zoo.qwen3(num_hidden_layers=1).bfloat16().eval()
    kind.quantize(model)
    return model


def assert_same_model(actual, expected):
    assert_same_state(actual.state_dict(), expected.state_dict())
    assert torch.equal(zoo.run_text(actual), zoo.run_text(expected))


@pytest.mark.parametrize(("has_map", "is_empty"), [(False, False), (True, False), (True, True)])
def test_accelerate_loads_a_checkpoint(kind, has_map, is_empty, device, tmp_path):
    model, file = quantized_qwen3(kind).to(device), str(tmp_path / "model.safetensors")
    save_file(model.state_dict(), file, metadata={"format": "pt"})
    if is_empty:
        with init_empty_weights():
            other = zoo.qwen3(num_hidden_layers=1).bfloat16().eval()
        kind.quantize(other)
    else:
        other = quantized_qwen3(kind)
    place = device.index or 0 if device.type == "cuda" else "cpu"
    load_checkpoint_in_model(other, file, device_map={"": place} if has_map else None)
    assert_same_model(other.to(device), model)
    assert type(other.model.layers[0].mlp.up_proj._buffers) is dict


@pytest.mark.parametrize("offload_state_dict", [False, True])
def test_accelerates_dtype_is_not_that_of_codes_and_scales(kind, offload_state_dict, tmp_path):
    layer, file = kind.layer(linear(torch.float16)), str(tmp_path / "model.safetensors")
    save_file(layer.state_dict(), file, metadata={"format": "pt"})
    other = kind.layer(linear(torch.float16 if offload_state_dict else torch.float32))
    options = {"dtype": torch.float16, "offload_state_dict": offload_state_dict}
    load_checkpoint_in_model(other, file, device_map={"": "cpu"}, **options)
    assert_same_state(other.state_dict(), layer.state_dict())
    assert other.weight.dtype == torch.float16


def test_accelerate_cannot_put_16_bit_weights_in_place_of_codes(kind, tmp_path):
    file = str(tmp_path / "model.safetensors")
    save_file(linear().state_dict(), file, metadata={"format": "pt"})
    layer = kind.layer(linear())
    before = layer.weight.clone()
    with pytest.raises(ValueError, match=r"the state dict is not|which has shape"):
        load_checkpoint_in_model(layer, file, device_map={"": "cpu"})
    assert torch.equal(layer.weight, before)


def test_accelerate_offloads_what_it_can(kind):
    model = quantized_qwen3(kind)
    expected = zoo.run_text(model)
    cpu_offload(model, "cpu", offload_buffers=True)
    assert torch.equal(model(zoo.tokens("cpu")).logits, expected)


@pytest.mark.parametrize("is_full", [False, True])
def test_the_state_dicts_of_torch_distributed(kind, is_full):
    model, other = quantized_qwen3(kind), quantized_qwen3(kind)
    options = distributed.StateDictOptions(full_state_dict=is_full)
    state = distributed.get_model_state_dict(model, options=options)
    assert_same_state(dict(sorted(state.items())), dict(sorted(model.state_dict().items())))
    distributed.set_model_state_dict(other, state)
    assert_same_model(other, model)


def test_safetensors_own_functions(kind, tmp_path):
    model, other = quantized_qwen3(kind), quantized_qwen3(kind)
    save_model(model, tmp_path / "model.safetensors")
    load_model(other, tmp_path / "model.safetensors")
    assert_same_model(other, model)


@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
def test_group_offloading_to_disk(kind, level, device, tmp_path):
    hooks = pytest.importorskip("diffusers.hooks")
    model = nn.ModuleDict({"blocks": nn.ModuleList([linear(device=device)])})
    kind.quantize(model)
    model.forward = lambda x: model.blocks[0](x)
    x = uneven(20, IN, device=device)
    expected = model(x)
    options = {"num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path)}
    hooks.apply_group_offloading(model.cpu(), device, offload_type=level, **options)
    assert list(tmp_path.iterdir())
    for _ in range(2):
        assert torch.equal(model(x), expected)


def test_layerwise_casting_to_float8(kind, device):
    hooks = pytest.importorskip("diffusers.hooks")
    layer, x = kind.layer(linear(device=device)), uneven(4, IN, device=device)
    layer.bias.copy_(layer.bias.to(torch.float8_e4m3fn))
    expected = layer(x)
    hooks.apply_layerwise_casting(nn.Sequential(layer), torch.float8_e4m3fn, BF16)
    for _ in range(2):
        assert torch.equal(layer(x), expected)
        assert layer.bias.dtype == layer.weight.dtype == torch.float8_e4m3fn


def test_a_bf16_state_dict_assigned_to_an_fp32_model(kind, tmp_path):
    model = quantized_qwen3(kind)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with init_empty_weights():
        other = zoo.qwen3(num_hidden_layers=1).eval()
    other.model.rotary_emb.bfloat16()
    kind.quantize(other)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    assert_same_model(other, model)
    assert other.model.layers[0].mlp.up_proj.weight.dtype == BF16


@pytest.mark.parametrize("bias", [False, True])
def test_a_bf16_state_dict_assigned_to_an_fp32_layer(kind, bias):
    source, layer = kind.layer(linear(bias=bias)), kind.layer(linear(torch.float32, "meta", bias))
    layer.load_state_dict(source.state_dict(), assign=True)
    x = uneven(4, IN)
    assert layer(x).dtype == BF16 and torch.equal(layer(x), source(x))


def through_a_pickle(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [None, copy.deepcopy, through_a_pickle])
def test_joined_projections_stay_quantised(kind, duplicate, device):
    original = zoo.flux().to(device).eval()
    kind.quantize(original)
    model = duplicate(original) if duplicate else original
    expected = zoo.run_flux(model)
    model.fuse_qkv_projections()
    attention = model.transformer_blocks[0].attn
    assert type(attention.to_qkv) is type(attention.to_added_qkv) is nk.QuantizedLinear
    assert attention.to_qkv.weight_only == kind.weight_only
    parts = [attention.to_q.weight, attention.to_k.weight, attention.to_v.weight]
    assert torch.equal(attention.to_qkv.weight, torch.cat(parts))
    # A last bit that differs between the two can change a code of an input.
    assert relative_error(zoo.run_flux(model), expected) < (1e-4 if kind.weight_only else 0.027)
    assert hasattr(original.transformer_blocks[0].attn, "to_qkv") == (model is original)
    model.unfuse_qkv_projections()
    assert torch.equal(zoo.run_flux(model), expected)
