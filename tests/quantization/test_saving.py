"""State dicts. The files in stored/ stand for those that users keep, so never rewrite them."""

import itertools
from pathlib import Path

import pytest
import torch
from accelerate import init_empty_weights
from models import zoo
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

import normkern as nk

from .formats import (
    FORMATS,
    IN,
    OUT,
    WEIGHT_FORMATS,
    assert_rounds,
    assert_same_state,
    exact_result,
    linear,
    relative_error,
    stored_weight,
    uneven,
)

STORED = Path(__file__).parent / "stored"
STORED_IN, STORED_OUT = 256, 16


def stored_linear():
    """The layer that each stored file was made from. Integers make it the same on any machine."""
    index = torch.arange(STORED_OUT * STORED_IN).view(STORED_OUT, STORED_IN)
    layer = nn.Linear(STORED_IN, STORED_OUT, dtype=torch.bfloat16)
    layer.weight.copy_((index * 7919 % 251 - 125) / 2 ** (7 + index // 48 % 5 + index // 1024))
    layer.bias.copy_(torch.arange(STORED_OUT) / 8 - 1)
    return layer


def load_stored(format):
    (name,) = (name for name, each in FORMATS.items() if each == format)
    return load_file(STORED / f"{name}.safetensors")


def test_a_stored_file_is_what_is_written_today(format, device):
    if format == nk.NVFP4():
        pytest.skip("the stored file has the scales of each block's largest value")
    layer = nk.QuantizedLinear(stored_linear().to(device), format, weight_only=False)
    state, stored = layer.state_dict(), load_stored(format)
    assert_same_state(dict(sorted(state.items())), dict(sorted(stored.items())))


def test_a_stored_file_loads(format, device):
    stored = load_stored(format)
    error = relative_error(stored_weight(stored, format), stored_linear().weight)
    assert error < (0.11 if format == nk.NVFP4() else 0.03)

    layer = nk.QuantizedLinear(
        nn.Linear(STORED_IN, STORED_OUT).to(device, torch.bfloat16), format, weight_only=False
    )
    layer.load_state_dict(stored)
    x = uneven(8, STORED_IN, device=device)
    assert_same_state(dict(sorted(layer.state_dict().items())), dict(sorted(stored.items())))
    assert_rounds(layer(x), exact_result(layer, x, format))


def test_a_model_loads_without_ever_holding_16_bit_weights(kind, device, tmp_path):
    model = zoo.qwen3().to(device, torch.bfloat16)
    kind.quantize(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")

    with init_empty_weights():
        loaded = zoo.qwen3().bfloat16()
    kind.quantize(loaded)
    assert all(tensor.is_meta for tensor in loaded.state_dict().values())
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    assert torch.equal(zoo.run_text(loaded.to(device)), zoo.run_text(model))


def test_tied_weights_pass_through_safetensors_own_functions(tmp_path):
    model, other = (zoo.qwen3(tie_word_embeddings=True) for _ in range(2))
    for each in (model, other):
        nk.quantize_model(each, nk.FP8())
    save_model(model, tmp_path / "model.safetensors")
    load_model(other, tmp_path / "model.safetensors")
    assert torch.equal(zoo.run_text(other), zoo.run_text(model))


def test_a_layers_entries_may_lie_in_different_shards(kind):
    source, layer = (kind.layer(linear()) for _ in range(2))
    state = source.state_dict()
    for name, tensor in state.items():
        missing, unexpected = layer.load_state_dict({name: tensor}, strict=False)
        assert set(missing) == set(state) - {name} and not unexpected
    assert_same_state(layer.state_dict(), state)


def test_an_fp8_dynamic_checkpoint_of_compressed_tensors_loads():
    """Those hold their scales in the model's dtype."""
    weight = uneven(OUT, IN)
    scale = weight.abs().amax(1, keepdim=True) / 440
    codes = (weight / scale).to(torch.float8_e4m3fn)
    layer = nk.QuantizedLinear(linear(torch.float32, "meta", bias=False), nk.FP8())
    layer.load_state_dict({"weight": codes, "weight_scale": scale}, assign=True)
    assert layer.state_dict()["weight_scale"].dtype == torch.float32
    assert torch.equal(layer.weight, codes.float() * scale.float())


@pytest.mark.parametrize(
    ("own", "saved"), list(itertools.permutations([*WEIGHT_FORMATS, "16-bit"], 2))
)
def test_another_format_is_refused(own, saved):
    layer, source = (
        nk.QuantizedLinear(linear(), WEIGHT_FORMATS[name]) if name in WEIGHT_FORMATS else linear()
        for name in (own, saved)
    )
    if own not in WEIGHT_FORMATS:
        with pytest.raises(RuntimeError, match=r"Unexpected key.*scale"):
            layer.load_state_dict(source.state_dict())
        return
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with pytest.raises(
        RuntimeError, match=r"the state dict is not.*Give quantize_model the format"
    ):
        layer.load_state_dict(source.state_dict(), strict=False)
    assert_same_state(layer.state_dict(), before)
