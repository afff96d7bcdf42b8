"""Quantised models as 0.1.0 stored them. They stand for users' files, so never rewrite them.

model_0.1.0/pickled.pt has a one-layer BERT in FP8 with its state dict and result, and a layer in
each format with its results. model_0.1.0/saved is that BERT's `save_pretrained`.
"""

from pathlib import Path

import pytest
import torch
import transformers
from quantization.formats import FORMATS, assert_same_state, relative_error
from safetensors.torch import load_file

import normkern as nk
from normkern.quantization.recipes import recipe_for

STORED = Path(__file__).with_name("model_0.1.0")


@pytest.fixture
def stored():
    with torch.no_grad():
        yield torch.load(STORED / "pickled.pt", weights_only=False)


def assert_is_the_stored_model(model, stored):
    assert_same_state(model.state_dict(), stored["state"])
    assert relative_error(model(stored["tokens"])[0], stored["hidden"]) < 1e-5


def test_a_pickled_model_runs_and_can_be_patched_again(stored):
    assert_is_the_stored_model(stored["model"], stored)
    assert len(nk.quantize_model(stored["model"], nk.FP8()).quantized) == 6
    assert_is_the_stored_model(stored["model"], stored)


@pytest.mark.parametrize("name", FORMATS)
def test_a_pickled_layer_runs(name, stored):
    layer = stored["layers"][name]
    assert layer.recipe == recipe_for(FORMATS[name], weight_only=False)
    # Another CPU may sum in another order, which can move a result by one step of bf16.
    torch.testing.assert_close(layer(stored["rows"]), stored["results"][name], rtol=2**-7, atol=0)


@pytest.mark.parametrize("source", ["state dict", "folder"])
def test_stored_weights_load_into_a_quantised_model(source, stored):
    config = transformers.AutoConfig.from_pretrained(STORED / "saved")
    model = transformers.AutoModel.from_config(config).eval()
    nk.quantize_model(model, nk.FP8())
    from_folder = load_file(STORED / "saved/model.safetensors")
    model.load_state_dict(from_folder if source == "folder" else stored["state"])
    assert_is_the_stored_model(model, stored)


def test_normkern_loads_the_folder_and_saves_it_again(stored, tmp_path):
    model = nk.from_pretrained(transformers.AutoModel, STORED / "saved", device="cpu")
    assert_is_the_stored_model(model, stored)
    model.save_pretrained(tmp_path)
    assert_is_the_stored_model(nk.from_pretrained(type(model), tmp_path, device="cpu"), stored)


@pytest.mark.parametrize("name", FORMATS)
def test_normkern_loads_a_folder_in_each_format(name, stored, tmp_path):
    """The folder is made here as 0.1.0 made it, from the entries of a pickled layer."""
    layer = stored["layers"][name]
    sizes = {"hidden_size": layer.in_features, "intermediate_size": layer.out_features}
    model = transformers.BertModel(
        transformers.BertConfig(**sizes, vocab_size=16, num_hidden_layers=1, num_attention_heads=2)
    )
    place = "encoder.layer.0.intermediate.dense"
    entries = {f"{place}.{key}": tensor for key, tensor in layer.state_dict().items()}
    model.to(layer.dtype).save_pretrained(tmp_path, state_dict={**model.state_dict(), **entries})
    loaded = nk.from_pretrained(type(model), tmp_path, device="cpu").get_submodule(place)
    torch.testing.assert_close(loaded(stored["rows"]), stored["results"][name], rtol=2**-7, atol=0)
    assert_same_state(loaded.state_dict(), layer.state_dict())


def test_a_pickled_model_saves_in_the_layout_of_compressed_tensors(stored, tmp_path):
    stored["model"].save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert config.quantization_config["quant_method"] == "compressed-tensors"
    loaded = nk.from_pretrained(transformers.AutoModel, tmp_path, device="cpu")
    assert_is_the_stored_model(loaded, stored)
