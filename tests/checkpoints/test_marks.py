"""A config beside our own state dict is marked, so that neither library takes codes for weights."""

import copy
import io
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from models import zoo
from quantization.formats import FORMATS, assert_same_state

import normkern as nk

from .support import load


def assert_refused(cls, folder):
    with pytest.raises(ValueError, match="quant_method"):
        cls.from_pretrained(folder)


def assert_saved_and_refused(model, folder):
    given = {"state_dict": model.state_dict()} if hasattr(model, "base_model_prefix") else {}
    type(model).save_pretrained(model, folder, **given)  # It converts nothing.
    mark = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert mark["quantized_by"] == "normkern"
    assert_refused(type(model), folder)
    assert_same_state(load(type(model), folder).state_dict(), model.state_dict())


def assert_reloads(model, folder):
    model.save_pretrained(folder)
    loaded, state = type(model).from_pretrained(folder).state_dict(), model.state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())


def through_a_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    text = transformers.LlamaConfig(**zoo.TEXT)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    return transformers.LlavaForConditionalGeneration(config)


@pytest.fixture(params=[zoo.qwen3, zoo.t5_encoder, llava, zoo.flux])
def model(request):
    return request.param()


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_each_format_is_refused(model, format, tmp_path):
    assert nk.quantize_model(model, format, weight_only=False).quantized
    assert_saved_and_refused(model, tmp_path)


@pytest.mark.parametrize(
    "duplicate",
    [lambda model: model, copy.deepcopy, through_a_pickle],
    ids=["itself", "deep copy", "pickle"],
)
@pytest.mark.parametrize("build", [zoo.t5_encoder, zoo.flux])  # kernels 0.16 cannot pickle Qwen3.
def test_the_config_is_marked_before_anything_is_saved(build, duplicate, tmp_path):
    """`Trainer` hands `save_pretrained` a state dict, and a user may save the config alone."""
    model = build()
    nk.quantize_model(model, nk.FP8())
    model = duplicate(model)
    assert model.config.quantization_config["format"] == "FP8()"
    assert_saved_and_refused(model, tmp_path)


def test_a_model_that_shares_the_config_is_untouched(tmp_path):
    model = zoo.qwen3()
    twin, before = type(model)(model.config), model.config.to_dict()
    nk.quantize_model(model, nk.FP8())
    assert twin.config.to_dict() == before
    assert_reloads(twin, tmp_path)


def test_the_models_modules_still_share_their_configs():
    model = llava()
    nk.quantize_model(model, nk.FP8())
    model.set_attn_implementation("eager")
    attention = model.model.language_model.layers[0].self_attn
    assert attention.config is model.config.text_config
    assert attention.config._attn_implementation == "eager"


def test_a_part_is_refused_if_it_is_quantised(tmp_path):
    model = llava()
    nk.quantize_model(model, nk.FP8(), skip="*.vision_tower")
    assert_saved_and_refused(model, tmp_path / "whole")
    assert_saved_and_refused(model.model.language_model, tmp_path / "text")
    assert_reloads(model.model.vision_tower, tmp_path / "vision")


def test_a_skipped_component_still_loads(tmp_path):
    parts = {"transformer": zoo.flux(), "text_encoder": zoo.t5_encoder()}
    nk.quantize_model(SimpleNamespace(components=parts), nk.FP8(), skip="text_encoder")
    assert_reloads(parts["text_encoder"], tmp_path)


def test_a_layer_that_was_made_by_hand_in_a_diffusers_model(tmp_path):
    model = zoo.flux()
    attention = model.transformer_blocks[0].attn
    attention.to_q = nk.QuantizedLinear(attention.to_q, nk.FP8())
    assert_saved_and_refused(model, tmp_path)


@pytest.mark.parametrize("part", ["model", "model.layers.1"])
def test_a_model_of_which_one_part_was_quantised_is_given_its_state_dict(part, tmp_path):
    model = zoo.qwen3()
    twin = type(model)(model.config)
    nk.quantize_model(model.get_submodule(part), nk.FP8())
    assert_saved_and_refused(model, tmp_path / "quantised")
    assert_reloads(twin, tmp_path / "twin")


@pytest.mark.parametrize("through", ["peft", "transformers"])
@pytest.mark.parametrize("part", ["", "model.layers"])
def test_an_adapter_is_saved_alone_and_loads(through, part, tmp_path):
    peft = pytest.importorskip("peft")
    model = zoo.qwen3().eval()
    nk.quantize_model(model.get_submodule(part), nk.FP8())
    base = copy.deepcopy(model)
    config = peft.LoraConfig(r=16, target_modules=["v_proj"], init_lora_weights=False)
    if through == "peft":
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "config.json").exists()
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(zoo.run_text(loaded), zoo.run_text(model))
