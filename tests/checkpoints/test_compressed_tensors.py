"""What we save, as compressed-tensors and transformers read it, and by the rules of vLLM 0.36."""

import pytest
import torch
import transformers
from ci_tools import require_module
from quantization.formats import KINDS, relative_error

import normkern as nk

from .architectures import build, run
from .support import assert_same_weights, config_of, stacked, tensors_of, weights

each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def compressed_tensors():
    require_module("compressed_tensors")


def save(name, folder, format, dtype=torch.bfloat16, **options):
    model = build(name, dtype)
    nk.quantize_model(model, format, **options)
    model.save_pretrained(folder)
    return model


def decoded(folder):
    """Each layer by the scheme that the config gives it, with compressed-tensors' own functions."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils import is_match, match_targets

    config = QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    schemes = {target: x for x in config.config_groups.values() for target in x.targets}
    tensors, linear = tensors_of(folder), torch.nn.Linear(1, 1)
    for layer in [key.removesuffix(".weight_scale") for key in tensors if key.endswith("t_scale")]:
        assert not is_match(layer, linear, config.ignore)
        scheme = schemes[match_targets(layer, linear, schemes)[0]]
        own = [key for key in tensors if key.startswith(f"{layer}.weight")]
        state = {key.removeprefix(f"{layer}."): tensors.pop(key) for key in own}
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        tensors[f"{layer}.weight"] = compressor.decompress(state, scheme)["weight"]
    return tensors


def assert_transformers_loads_the_same(model, folder):
    theirs, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    result, ours = run(theirs), weights(model)  # It decodes in its first call.
    # It rounds a scale, NVFP4's twice, and then the weight.
    assert_same_weights(ours, {key: theirs.get_parameter(key) for key in ours}, roundings=3)
    return result


@each_kind
@pytest.mark.parametrize("name", ["llama", "moe", "gpt_oss"])
def test_compressed_tensors_decodes_our_weights(name, kind, tmp_path):
    model = save(name, tmp_path, kind.format, weight_only=kind.weight_only, head=nk.FP8())
    ours, theirs = weights(model), stacked(decoded(tmp_path), model)
    assert_same_weights(ours, {key: theirs[key] for key in ours}, roundings=2)


@each_kind
def test_transformers_loads_each_format(kind, tmp_path):
    model = save("tied", tmp_path, kind.format, weight_only=kind.weight_only)
    result = assert_transformers_loads_the_same(model, tmp_path)
    # Quantised inputs flip a code wherever two programs round differently.
    assert relative_error(result, run(model)) < (0.02 if kind.weight_only else 0.15)


@pytest.mark.parametrize("format", [nk.FP8(), nk.MXFP4()], ids=["fp8", "mxfp4"])
@pytest.mark.parametrize("name", ["vision", "joined", "bert", "moe", "mixtral"])
def test_transformers_loads_each_architecture(name, format, tmp_path):
    model = save(name, tmp_path, format)
    if (name, format, transformers.__version__) == ("vision", nk.FP8(), "5.17.0"):
        with pytest.raises(RuntimeError, match="same dtype"):  # It casts no scale that it renames.
            run(type(model).from_pretrained(tmp_path))
    else:
        assert_transformers_loads_the_same(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("tied", nk.NVFP4(), {"head": nk.FP8()}),
        ("tied", nk.FP8(), {"head": nk.NVFP4(), "skip": "*.mlp"}),
        ("mixtral", nk.MXFP8(), {"skip": "*.experts"}),
        ("gpt_oss", nk.FP8(), {"skip": "*.experts"}),
        ("moe", nk.FP8(), {"skip": "*.self_attn", "head": nk.MXFP4()}),
    ],
)
def test_transformers_loads_mixed_formats(name, format, options, tmp_path):
    assert_transformers_loads_the_same(save(name, tmp_path, format, **options), tmp_path)


def test_transformers_loads_it_into_a_class_with_another_prefix(tmp_path):
    model = save("bert", tmp_path, nk.MXFP4(), skip="*.intermediate")
    base = transformers.BertModel.from_pretrained(tmp_path, add_pooling_layer=False)
    assert relative_error(run(base), run(model.bert)) < 0.02


@pytest.mark.parametrize(
    ("name", "format", "options", "cause"),
    [
        ("moe", nk.NVFP4(), {}, "the experts"),
        ("moe", nk.MXFP8(), {}, "the experts"),
        ("moe", nk.FP8(group_size=128), {}, "the experts"),
        ("gpt_oss", nk.MXFP4(), {}, "the experts"),
        ("mixtral", nk.NVFP4(), {"skip": "*.experts"}, "16-bit experts"),
        ("llama4", nk.FP8(), {}, "Llama 4's experts"),
        ("conv1d", nk.MXFP4(), {}, "the Conv1D layers"),
        ("bert", nk.FP8(), {"head": nk.FP8()}, "this checkpoint's quantised head"),
    ],
)
def test_transformers_refuses_what_it_would_misread(name, format, options, cause, tmp_path):
    model = save(name, tmp_path, format, **options)
    with pytest.raises(ValueError, match=f"transformers would misread {cause}.*normkern"):
        type(model).from_pretrained(tmp_path)


def test_a_part_that_is_loaded_from_the_whole_is_refused(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config={**sizes, "vocab_size": 64}, vision_config=sizes)
    model = transformers.CLIPModel(config)
    nk.quantize_model(model, nk.FP8())
    model.save_pretrained(tmp_path)
    for cls, part in (("CLIPTextModel", model.text_model), ("CLIPVisionModel", model.vision_model)):
        with pytest.raises(ValueError, match="quant_method"):
            getattr(transformers, cls).from_pretrained(tmp_path)
        loaded = nk.from_pretrained(getattr(transformers, cls), tmp_path, device="cpu")
        assert_same_weights(weights(loaded), weights(part), roundings=0)


def test_the_layers_that_vllm_joins_share_a_global_scale(tmp_path):
    save("mixtral", tmp_path, nk.NVFP4())
    tensors = tensors_of(tmp_path)
    attention = [f"self_attn.{name}_proj" for name in "qkv"]
    experts = [[f"block_sparse_moe.experts.{e}.{name}" for name in ("w1", "w3")] for e in range(3)]
    for names in (attention, *experts):
        scales = [tensors[f"model.layers.0.{name}.weight_global_scale"] for name in names]
        assert all(scale.shape == (1,) and scale.dtype == torch.float32 for scale in scales)
        assert len({scale.item() for scale in scales}) == 1


def test_the_config_has_what_vllm_looks_for(tmp_path):
    """Its routers are Linear layers, and its FP8 experts need quantised inputs."""
    save("mixtral", tmp_path, nk.FP8())
    config = config_of(tmp_path)["quantization_config"]
    assert {"lm_head", "model.layers.0.block_sparse_moe.gate"} <= set(config["ignore"])
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    assert config["config_groups"] == {
        "group_0": {
            "targets": ["Linear"],
            "format": "float-quantized",
            "weights": {**common, "strategy": "channel", "dynamic": False},
            "input_activations": {**common, "strategy": "token", "dynamic": True},
        }
    }
