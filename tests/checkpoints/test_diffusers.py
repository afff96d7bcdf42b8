"""diffusers' models load as they are quantised, and round-trip under their own names."""

import pytest
import torch
from models import zoo
from models.tiny import diffusion
from quantization.formats import KINDS

import normkern as nk

from .support import assert_same_model, kinds, load

diffusers = pytest.importorskip("diffusers")
FLUX = diffusers.FluxTransformer2DModel


@pytest.mark.parametrize("options", [{}, {"torch_dtype": torch.bfloat16}], ids=["fp32", "bf16"])
@pytest.mark.parametrize("shard_size", ["10GB", "100KB"])
def test_16_bits_give_what_quantize_model_does(shard_size, options, device, tmp_path):
    zoo.flux().bfloat16().save_pretrained(tmp_path / "transformer", max_shard_size=shard_size)
    options = {**options, "subfolder": "transformer"}
    expected = FLUX.from_pretrained(tmp_path, **options).to(device)
    nk.quantize_model(expected, nk.NVFP4(), skip="*.ff")
    actual = load(FLUX, tmp_path, nk.NVFP4(), skip="*.ff", device=device, **options)
    assert_same_model(actual, expected, zoo.run_flux)
    assert dict(actual.config) == dict(expected.config)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_format_round_trips(kind, tmp_path):
    model = zoo.flux().bfloat16().eval()
    kind.quantize(model)
    model.save_pretrained(tmp_path)
    assert_same_model(load(diffusers.AutoModel, tmp_path), model, zoo.run_flux)
    with pytest.raises(ValueError, match="quant_method"):
        FLUX.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["Kandinsky5Transformer3DModel", "PriorTransformer"])
def test_tensors_in_fp32_and_buffers_come_back_in_their_dtypes(name, tmp_path):
    tiny = diffusion.build(name)
    tiny.model.save_pretrained(tmp_path / "original")
    model = load(type(tiny.model), tmp_path / "original", nk.FP8(), torch_dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "ours")
    assert_same_model(load(type(model), tmp_path / "ours"), model, lambda each: tiny.run(each)[0])


def test_layers_of_several_kinds_round_trip(tmp_path):
    model = zoo.flux().eval()
    nk.quantize_model(model.transformer_blocks, nk.FP8(), weight_only=True)
    nk.quantize_model(model.single_transformer_blocks, nk.MXFP8())
    nk.patch(model)
    model.save_pretrained(tmp_path)
    assert_same_model(load(FLUX, tmp_path), model, zoo.run_flux)


def test_a_pipeline_is_rebuilt_from_its_models(tmp_path):
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "tokenizer_2"])
    parts = {"transformer": zoo.flux().eval(), "text_encoder_2": zoo.t5_encoder().eval()}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler=scheduler, **parts, **absent)
    nk.quantize_model(pipeline, nk.NVFP4())
    pipeline.save_pretrained(tmp_path)

    loaded = {name: load(type(part), tmp_path, subfolder=name) for name, part in parts.items()}
    rebuilt = diffusers.FluxPipeline.from_pretrained(tmp_path, **loaded, **absent).to("cpu")
    assert kinds(rebuilt.text_encoder_2)
    assert_same_model(rebuilt.text_encoder_2, pipeline.text_encoder_2)
    inputs = {"prompt_embeds": torch.randn(1, 8, 32), "pooled_prompt_embeds": torch.randn(1, 32)}
    inputs |= {"latents": torch.randn(1, 4, 16), "height": 32, "width": 32}
    images = [
        each(**inputs, num_inference_steps=2, output_type="latent").images
        for each in (pipeline, rebuilt)
    ]
    assert torch.equal(*images)


def test_a_missing_tensor_is_named(tmp_path):
    zoo.flux().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks transformer_blocks\.1\."):
        load(FLUX, tmp_path, nk.FP8(), num_layers=2)


def test_a_pickle_is_not_read(tmp_path):
    zoo.flux().save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(OSError, match="safetensors"):
        load(FLUX, tmp_path, nk.FP8())


def test_a_pipelines_class_is_refused(tmp_path):
    with pytest.raises(ValueError, match="load each quantised model by itself"):
        load(diffusers.FluxPipeline, tmp_path)
