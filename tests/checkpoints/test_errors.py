"""A checkpoint that cannot be loaded as it was meant gets an error that names the cause."""

import json

import pytest
import torch
import transformers

import normkern as nk

from .architectures import build
from .support import (
    assert_same_model,
    config_of,
    load,
    replace_tensors,
    saved,
    set_quantization_config,
    tensors_of,
)

AUTO = transformers.AutoModelForCausalLM
LAYER, EXPERT = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts.4.up_proj"
FORMATS = {"16 bits": None, "fp8": nk.FP8(), "nvfp4": nk.NVFP4(), "mxfp4": nk.MXFP4()}


def save(folder, format):
    model = build("moe")
    if format:
        nk.quantize_model(model, format)
    model.save_pretrained(folder)
    return model


def own_tensors(folder):
    tensors = tensors_of(folder)
    starts = (LAYER, EXPERT, "model.norm", "lm_head", "model.layers.0.mlp.gate")
    return tensors, [key for key in tensors if key.startswith(starts)]


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_each_missing_tensor(format, tmp_path):
    save(tmp_path, format)
    tensors, keys = own_tensors(tmp_path)
    for key in keys:
        replace_tensors(tmp_path, {**tensors, key: None})
        with pytest.raises(ValueError, match=f"lacks .*{key.removesuffix('_packed')}"):
            load(AUTO, tmp_path, nk.FP8())


@pytest.mark.parametrize("format", [None, nk.NVFP4()])
def test_an_expert_under_another_number(format, tmp_path):
    save(tmp_path, format)
    tensors = tensors_of(tmp_path)
    own = [key for key in tensors if ".experts.4." in key]
    moved = {key.replace(".experts.4.", ".experts.99."): tensors[key] for key in own}
    replace_tensors(tmp_path, {**tensors, **dict.fromkeys(own), **moved})
    with pytest.raises(ValueError, match=r"lacks .*experts\.4\."):
        load(AUTO, tmp_path, nk.FP8())


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_each_misshapen_tensor(format, tmp_path):
    save(tmp_path, format)
    tensors, keys = own_tensors(tmp_path)
    for key in keys:
        tensor = tensors[key]
        for wrong in (tensor[:1], tensor[1:]) if len(tensor) > 1 else (tensor.repeat(2),):
            replace_tensors(tmp_path, {**tensors, key: wrong})
            with pytest.raises(ValueError, match=key):
                load(AUTO, tmp_path, nk.FP8())


@pytest.mark.parametrize("options", [{}, {"ignore_mismatched_sizes": True}])
def test_a_misshapen_stack_that_the_library_loads(options, tmp_path):
    """normkern can quantise no experts of this width."""
    saved("moe", tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=r"experts|ignore_mismatched_sizes"):
        load(AUTO, tmp_path, moe_intermediate_size=24, **options)


def test_a_head_that_the_checkpoint_has_no_weights_for(tmp_path):
    saved("llama", tmp_path)
    with pytest.raises(ValueError, match=r"lacks score\.weight"):
        load(transformers.AutoModelForSequenceClassification, tmp_path, nk.FP8())


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file(kept, tmp_path):
    saved("llama", tmp_path, max_shard_size="200KB")
    file = sorted(tmp_path.glob("*.safetensors"))[1]
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{file.name} is truncated"):
        load(AUTO, tmp_path, nk.FP8())


def test_a_missing_shard(tmp_path):
    saved("llama", tmp_path, max_shard_size="200KB")
    file = sorted(tmp_path.glob("*.safetensors"))[1]
    file.unlink()
    with pytest.raises(OSError, match=file.name):
        load(AUTO, tmp_path, nk.FP8())


def test_a_pickle_is_not_read(tmp_path):
    model = build("llama")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match=r"model\.safetensors"):
        load(AUTO, tmp_path, nk.FP8())


CODE = """
from pathlib import Path
import transformers

Path({marker!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, marker = tmp_path / "own", tmp_path / "ran"
    saved("llama", folder)
    (folder / "own.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = {**config_of(folder), "model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    for options in ({}, {"trust_remote_code": False}):
        with pytest.raises(ValueError, match="trust_remote_code"):
            load(AUTO, folder, nk.FP8(), **options)
    assert not marker.exists()
    model = load(AUTO, folder, nk.FP8(), trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert isinstance(model.model.layers[0].mlp.up_proj, nk.QuantizedLinear)


ROTATION = {"config_groups": {"u": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method is 'gptq'"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo is W4A16_AWQ"),
        ({"transform_config": ROTATION}, "rotates activations"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_a_config_that_normkern_cannot_follow(changes, message, tmp_path):
    save(tmp_path, nk.FP8())
    set_quantization_config(tmp_path, {**config_of(tmp_path)["quantization_config"], **changes})
    with pytest.raises(ValueError, match=message):
        load(AUTO, tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("pre_quant_scale", torch.ones(128), "pre_quant_scale, which normkern cannot apply"),
        ("weight_zero_point", torch.ones(128, 1), "zero_point is not zero"),
        ("weight", torch.ones(128, 128, dtype=torch.int8), "an integer format"),
        ("weight", torch.ones(128, 128).to(torch.float8_e5m2), "F8_E5M2"),
        ("weight", torch.ones(128, 128), "not compressed, or its codes were cast"),
    ],
)
def test_a_tensor_that_would_change_the_result(name, tensor, message, tmp_path):
    save(tmp_path, nk.FP8())
    replace_tensors(tmp_path, {**tensors_of(tmp_path), f"{LAYER}.{name}": tensor})
    with pytest.raises(ValueError, match=message):
        load(AUTO, tmp_path)


def test_zero_points_of_zero_are_no_error(tmp_path):
    model = save(tmp_path, nk.FP8())
    zeros = torch.zeros(128, 1).to(torch.float8_e4m3fn)
    replace_tensors(tmp_path, {**tensors_of(tmp_path), f"{LAYER}.weight_zero_point": zeros})
    assert_same_model(load(AUTO, tmp_path), model)


def test_a_folder_with_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    saved("llama", tmp_path)
    peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["v_proj"])).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="has an adapter"):
        load(AUTO, tmp_path, nk.FP8())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp8"}, "format must be one of"),
        ({"head": "fp8"}, "head must be one of"),
        ({"weight_only": "yes"}, "weight_only must be"),
        ({"format": nk.FP8(), "skip": "nothing"}, "skip has 'nothing'"),
        ({"use_safetensors": False}, "use_safetensors"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config cannot"),
        ({"device": None, "device_map": {"model": "cpu", "lm_head": "disk"}}, "one device"),
        ({"device_map": "cpu"}, "one device"),
    ],
)
def test_arguments(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(saved("llama", tmp_path), tmp_path, **options)


@pytest.mark.parametrize(
    "cls", [torch.nn.Linear, "AutoModel", transformers.AutoTokenizer, transformers.AutoConfig]
)
def test_a_class_that_is_no_model(cls, tmp_path):
    with pytest.raises(ValueError, match="cls must be a model class"):
        load(cls, tmp_path)
