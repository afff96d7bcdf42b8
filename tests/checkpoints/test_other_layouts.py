"""ModelOpt's layout, transformers' own `fp8`, and gpt-oss's MXFP4.

Their tools need a GPU or an older torch, so these checkpoints are written here. The last two are
compared with what transformers decodes, and ModelOpt's with its formula.
"""

import json

import pytest
import torch
import transformers
from quantization.formats import relative_error

import normkern as nk

from .architectures import build, class_of, run
from .support import (
    assert_same_model,
    assert_same_weights,
    kinds,
    load,
    replace_tensors,
    set_quantization_config,
    tensors_of,
    weights,
)

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("error:normkern")


def rewrite(model, folder, encode):
    """Replaces each projection with the tensors of `encode`. Returns the model that they mean."""
    model.save_pretrained(folder)
    tensors, meant = tensors_of(folder), tensors_of(folder)
    for key in [
        key
        for key in tensors
        if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))
    ]:
        entries, meant[key] = encode(*tensors.pop(key).shape)
        tensors |= {key.removesuffix("weight") + name: x for name, x in entries.items()}
    replace_tensors(folder, meant)
    expected = type(model).from_pretrained(folder, dtype=torch.float32)
    replace_tensors(folder, tensors)
    return expected


def scales(*shape):
    return (torch.rand(shape) + 0.5) / 4096


def fp8_codes(*shape):
    return (torch.randn(shape) * 64).to(E4M3)


def modelopt_fp8(rows, width):
    codes, scale = fp8_codes(rows, width), scales()
    entries = {"weight": codes, "weight_scale": scale, "input_scale": scales(), "k_scale": scales()}
    return entries, codes.float() * scale


def modelopt_rows(rows, width):
    codes, scale = fp8_codes(rows, width), scales(rows)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale[:, None]


def in_blocks(name, side=128, shape=lambda grid: grid):
    def encode(rows, width):
        codes, grid = fp8_codes(rows, width), scales(-(-rows // side), -(-width // side))
        full = torch.kron(grid, torch.ones(side, side))[:rows, :width]
        return {"weight": codes, name: shape(grid)}, codes.float() * full

    return encode


def modelopt_nvfp4(rows, width):
    codes = torch.randint(16, (rows, width))
    blocks, scale = (torch.rand(rows, width // 16) * 64 + 1).to(E4M3), scales()
    entries = {"weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": blocks}
    entries |= {"weight_scale_2": scale, "input_scale": scales()}
    return entries, E2M1[codes] * blocks.float().repeat_interleave(16, 1) * scale


MODELOPT = {
    "FP8": (modelopt_fp8, "FP8()", False),
    "FP8_PER_CHANNEL_PER_TOKEN": (modelopt_rows, "FP8()", False),
    "FP8_PB_WO": (
        in_blocks("weight_scale", shape=lambda grid: grid[:, None, :, None]),
        "FP8(group_size=128)",
        True,
    ),
    "NVFP4": (modelopt_nvfp4, "NVFP4()", True),
    "W4A16_NVFP4": (modelopt_nvfp4, "NVFP4()", True),
}


@pytest.mark.parametrize("place", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("algorithm", MODELOPT)
def test_modelopt(algorithm, place, device, tmp_path):
    encode, format, weight_only = MODELOPT[algorithm]
    expected = rewrite(build("mixtral"), tmp_path, encode)
    if place == "config.json":
        set_quantization_config(tmp_path, {"quant_method": "modelopt", "quant_algo": algorithm})
    else:
        settings = {"quant_algo": algorithm, "exclude_modules": ["lm_head", "*.gate"]}
        (tmp_path / place).write_text(json.dumps({"quantization": settings}))
    model, info = load(class_of("mixtral"), tmp_path, device=device, output_loading_info=True)
    assert not info["unexpected_keys"]
    assert_same_weights(weights(model), weights(expected), roundings=0)
    assert kinds(model)["model.layers.0.mlp.experts"] == (format, True)
    if device == "cpu":
        assert kinds(model)["model.layers.0.self_attn.q_proj"] == (format, weight_only)
    model.save_pretrained(tmp_path / "ours")
    assert_same_model(load(class_of("mixtral"), tmp_path / "ours", device=device), model)


def test_modelopt_with_a_format_for_each_layer(tmp_path):
    def encode(rows, width):
        return (modelopt_fp8 if 256 not in (rows, width) else MODELOPT["FP8_PB_WO"][0])(rows, width)

    expected = rewrite(build("tied"), tmp_path, encode)
    layers = {f"model.layers.0.self_attn.{x}_proj": {"quant_algo": "FP8"} for x in "qkvo"}
    layers |= {
        f"model.layers.0.mlp.{x}_proj": {"quant_algo": "FP8_PB_WO"} for x in ("gate", "up", "down")
    }
    set_quantization_config(tmp_path, {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    model = load(class_of("tied"), tmp_path)
    assert_same_weights(weights(model), weights(expected), roundings=0)
    assert {name for name, (_, weight_only) in kinds(model).items() if weight_only} == {
        name for name in layers if "mlp" in name
    }


def fp8_config(side=128):
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [side, side],
    }


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_transformers_fp8(name, tmp_path):
    rewrite(build(name, num_key_value_heads=4), tmp_path, in_blocks("weight_scale_inv"))
    set_quantization_config(tmp_path, fp8_config())
    decoding = transformers.FineGrainedFP8Config(dequantize=True)
    expected = class_of(name).from_pretrained(tmp_path, quantization_config=decoding)
    model = load(class_of(name), tmp_path)
    assert {format for format, _ in kinds(model).values()} == {"FP8(group_size=128)"}
    assert_same_weights(weights(model), weights(expected))


def test_blocks_that_do_not_divide_the_rows(tmp_path):
    """As in DeepSeek's attention. Here Q has 192 rows, and K and V 96."""
    model = build("llama", head_dim=48, intermediate_size=384)
    expected = rewrite(model, tmp_path, in_blocks("weight_scale_inv"))
    set_quantization_config(tmp_path, fp8_config())
    with pytest.warns(
        UserWarning, match=r"decoded 2 .* model.layers.0.self_attn.o_proj: its scales"
    ):
        model = load(type(model), tmp_path, dtype=torch.float32)
    assert len(kinds(model)) == 12
    assert_same_weights(weights(model), weights(expected), roundings=0)


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_blocks_that_normkern_has_no_kernel_for_are_decoded(name, tmp_path):
    expected = rewrite(build(name), tmp_path, in_blocks("weight_scale_inv", 32))
    set_quantization_config(tmp_path, fp8_config(32))
    with pytest.warns(UserWarning, match="its scales do not each cover 128 columns"):
        model = load(class_of(name), tmp_path, dtype=torch.float32)
    assert not kinds(model)
    assert_same_weights(weights(model), weights(expected), roundings=0)


def test_a_layer_that_transformers_splits_keeps_its_codes(tmp_path):
    model = build("joined")
    model.save_pretrained(tmp_path)
    tensors = tensors_of(tmp_path)
    (key,) = (key for key in tensors if key.endswith("Wqkv.weight"))
    entries, values = in_blocks("weight_scale_inv")(*tensors[key].shape)
    replace_tensors(
        tmp_path,
        {**tensors, key: entries["weight"], f"{key}_scale_inv": entries["weight_scale_inv"]},
    )
    set_quantization_config(tmp_path, fp8_config())
    attention = load(type(model), tmp_path).layers[0].self_attn
    parts = (attention.q_proj, attention.k_proj, attention.v_proj)
    assert torch.equal(torch.cat([x.quantized_weight.dequantize() for x in parts]), values)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_experts_that_are_stored_as_one_stack(is_transposed, tmp_path):
    """Qwen3-VL's are, with their inputs in rows."""
    model = build("moe", hidden_size=384)
    model.save_pretrained(tmp_path, save_original_format=False)
    tensors, expected = tensors_of(tmp_path), weights(model)
    for key in [key for key in tensors if ".experts." in key]:
        parts = [in_blocks("scale")(*matrix.shape) for matrix in tensors[key]]
        expected[key] = torch.stack([values for _, values in parts])
        for name, ending in (("weight", ""), ("scale", "_scale_inv")):
            stack = torch.stack([entries[name] for entries, _ in parts])
            tensors[key + ending] = stack.mT if is_transposed else stack
    replace_tensors(tmp_path, tensors)
    set_quantization_config(tmp_path, fp8_config())
    assert_same_weights(weights(load(type(model), tmp_path)), expected, roundings=0)


def test_gpt_oss(device, tmp_path):
    model = build("gpt_oss")
    model.save_pretrained(tmp_path)
    tensors = tensors_of(tmp_path)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, width, rows = tensors.pop(key).shape
        blocks = (experts, rows, width // 32)
        tensors[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(118, 122, blocks, dtype=torch.uint8)
    replace_tensors(tmp_path, tensors)
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    set_quantization_config(tmp_path, {"quant_method": "mxfp4", "modules_to_not_convert": left})
    decoding = transformers.Mxfp4Config(dequantize=True)
    expected = type(model).from_pretrained(tmp_path, quantization_config=decoding).to(device)

    model = load(type(model), tmp_path, device=device)
    assert kinds(model) == {"model.layers.0.mlp.experts": ("MXFP4()", True)}
    assert_same_weights(weights(model), weights(expected), roundings=0)
    assert relative_error(run(model), run(expected)) < 0.02

    model = load(type(model), tmp_path, nk.FP8(), device=device)
    assert sorted(format for format, _ in kinds(model).values()) == [*["FP8()"] * 4, "MXFP4()"]
    model.save_pretrained(tmp_path / "ours")
    assert_same_model(load(type(model), tmp_path / "ours", device=device), model)
