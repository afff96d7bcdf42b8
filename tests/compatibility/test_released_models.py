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
def test_stored_weights_load_as_the_manual_says(source, stored):
    config = transformers.AutoConfig.from_pretrained(STORED / "saved")
    model = transformers.AutoModel.from_config(config).eval()
    nk.quantize_model(model, nk.FP8())
    from_folder = load_file(STORED / "saved/model.safetensors")
    model.load_state_dict(from_folder if source == "folder" else stored["state"])
    assert_is_the_stored_model(model, stored)


def test_from_pretrained_refuses_what_a_pickled_model_saves(stored, tmp_path):
    stored["model"].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModel.from_pretrained(tmp_path)
