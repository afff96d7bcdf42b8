"""A 16-bit checkpoint is quantised as it arrives, to the bits that `quantize_model` gives."""

import copy
import gc
import re
import weakref
from unittest import mock

import pytest
import torch
import transformers
from quantization.formats import KINDS

import normkern as nk
from normkern.models.checkpoints.files import Files
from normkern.quantization.recipes import Recipe

from .architectures import ARCHITECTURES, build, class_of, run
from .support import assert_same_model, kinds, load, replace_tensors, saved, tensors_of

AUTO = transformers.AutoModelForCausalLM


def assert_as_quantize_model(cls, folder, format, library=None, device="cpu", **options):
    library = library or {}
    expected = cls.from_pretrained(folder, **library).to(device)
    nk.quantize_model(expected, format, **options)
    actual = load(cls, folder, format, device=device, **options, **library)
    assert kinds(actual)
    assert_same_model(actual, expected)
    return actual


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_in_shards(name, device, tmp_path):
    cls = saved(name, tmp_path, max_shard_size="50KB")
    assert_as_quantize_model(cls, tmp_path, nk.NVFP4(), device=device)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_format(kind, tmp_path):
    saved("mixtral", tmp_path)
    assert_as_quantize_model(AUTO, tmp_path, kind.format, weight_only=kind.weight_only)


@pytest.mark.parametrize("name", ["llama", "tied", "bert"])
def test_skip_and_head(name, device, tmp_path):
    options = {"skip": ["*.k_proj" if name != "bert" else "*.key"], "head": nk.FP8()}
    assert_as_quantize_model(saved(name, tmp_path), tmp_path, nk.NVFP4(), None, device, **options)


def test_a_head_alone(tmp_path):
    model = load(saved("llama", tmp_path), tmp_path, head=nk.MXFP4())
    assert kinds(model) == {"lm_head": ("MXFP4()", True)}


def test_without_a_format_the_model_is_only_patched(tmp_path):
    cls = saved("tied", tmp_path)
    model, expected = load(cls, tmp_path), cls.from_pretrained(tmp_path)
    nk.patch(expected)
    assert_same_model(model, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "forward" in vars(model.model.layers[0])
    assert model.config.to_dict() == expected.config.to_dict()


def test_the_other_keywords_go_to_the_library(tmp_path):
    model = build("llama")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "inner", variant="small")
    options = {"subfolder": "inner", "variant": "small", "dtype": torch.float16}
    options |= {"attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = assert_as_quantize_model(AUTO, tmp_path, nk.FP8(), options)
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert (model.config.rms_norm_eps, model.generation_config.max_new_tokens) == (0.5, 7)
    assert not model.training


def test_a_given_config_is_followed_and_not_changed(tmp_path):
    cls, config = saved("llama", tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    config.num_hidden_layers = 1
    before = config.to_dict()
    assert len(load(cls, tmp_path, nk.FP8(), config=config).model.layers) == 1
    assert config.to_dict() == before


def test_layers_that_the_model_keeps_in_fp32(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    cls, options = transformers.T5EncoderModel, {"dtype": torch.float16}
    model = assert_as_quantize_model(cls, tmp_path, nk.FP8(), options)
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.dtype == torch.float32


def test_a_class_with_or_without_the_prefix_of_the_checkpoint(tmp_path):
    saved("tied", tmp_path / "whole")
    assert_as_quantize_model(transformers.AutoModel, tmp_path / "whole", nk.FP8())
    build("tied").model.save_pretrained(tmp_path / "base")
    assert_as_quantize_model(AUTO, tmp_path / "base", nk.FP8())


def test_the_library_reports_only_tensors_that_nothing_uses(tmp_path):
    cls = saved("moe", tmp_path)
    replace_tensors(tmp_path, {**tensors_of(tmp_path), "model.extra": torch.ones(2)})
    _, info = load(cls, tmp_path, nk.FP8(), output_loading_info=True)
    assert set(info["unexpected_keys"]) == {"model.extra"}


def test_it_shows_its_progress(tmp_path, capsys):
    load(saved("llama", tmp_path), tmp_path, nk.FP8())
    assert re.search(r"normkern: loading weights: (\d+)/\1, \d+ s\n", capsys.readouterr().err)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_less_than_one_layer_is_ever_in_16_bits(name, tmp_path, monkeypatch):
    original = build(name, num_hidden_layers=4)
    original.save_pretrained(tmp_path)
    layer = sum(weight.nbytes for weight in original.model.layers[0].parameters())
    alive, peaks = weakref.WeakSet(), []
    read, encode = Files.read, Recipe.encode_weight

    def watched(tensor):
        if not tensor.is_meta:
            alive.add(tensor.untyped_storage())
            peaks.append(sum(storage.nbytes() for storage in alive))
        return tensor

    monkeypatch.setattr(Files, "read", lambda *arguments: watched(read(*arguments)))
    monkeypatch.setattr(Recipe, "encode_weight", lambda r, w, *s: encode(r, watched(w), *s))
    gc.disable()  # A cycle would keep weights for longer in some runs than in others.
    try:
        load(class_of(name), tmp_path, nk.NVFP4(), head=nk.FP8())
    finally:
        gc.enable()
    assert layer / 3 < max(peaks) < layer


def test_experts_go_straight_into_their_stack(tmp_path):
    """transformers' own steps would hold them twice."""
    cls = saved("moe", tmp_path)
    with mock.patch("torch.stack", wraps=torch.stack) as stack:
        load(cls, tmp_path, nk.FP8())
    assert {call.args[0][0].dtype for call in stack.call_args_list if len(call.args[0]) == 11} == {
        torch.int64
    }


def test_the_model_is_an_ordinary_one(tmp_path):
    cls = saved("tied", tmp_path)
    with torch.inference_mode():
        model = load(cls, tmp_path, nk.FP8())
    assert not hasattr(model, "hf_quantizer") and not getattr(model, "is_quantized", False)
    assert_same_model(copy.deepcopy(model), model)
    with torch.enable_grad():
        run(model).sum().backward()
    assert model.model.embed_tokens.weight.grad.any()
    codes = weakref.ref(model.model.layers[0].mlp.up_proj.codes)
    gc.disable()
    try:
        del model
        assert codes() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_the_default_device_is_the_current_gpu(tmp_path):
    model = nk.from_pretrained(saved("moe", tmp_path), tmp_path, nk.FP8())
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
