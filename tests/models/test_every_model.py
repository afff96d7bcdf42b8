"""Every architecture of transformers and diffusers that can be shrunk, before and after `patch`."""

import pytest
import torch
import transformers

from .blocks import block_names, fused_blocks
from .compare import relative_error
from .parity import Twins
from .tiny import autoencoders, diffusion, language, pipelines

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("plain_backends")]

# Its rotation rounds to bf16 even in an fp32 model, so the last bit of a norm can flip a rounding.
BF16_ONLY = ["Kandinsky5Transformer3DModel"]
# The stock models raise in bf16.
FP32_ONLY = ["FNetForMaskedLM", "MraForMaskedLM"]
FP32_ONLY += ["AutoencoderKLCosmos", "AutoencoderTiny", "MMAudioVAE"]
# It keeps all its layers in fp32.
FP32_ONLY.append("AutoencoderKLMiniMaxH3Audio")
if transformers.__version__.startswith("5.17."):
    FP32_ONLY.append("DeepseekV4ForCausalLM")
UNSUITED = {
    # A convolution or a transpose gives these modules rows that are not dense.
    "Inkling2ForCausalLM": "*.v_proj.norm",
    "Inkling2LoopForCausalLM": "*.v_proj.norm",
    "InklingForCausalLM": "*.k_norm",
    "ZayaForCausalLM": "*.self_attn",
    "SanaTransformer2DModel": "*.ff",
    "SanaVideoTransformer3DModel": "*.ff",
    "SanaWMTransformer3DModel": "*.mlp *.attn.attn",
    # The kernels lack these formulas, or the way in which they round.
    "AutoencoderSAME": "*.attn",
    "BeamForCausalLM": "*.mlp.experts",
    "FalconH1ForCausalLM": "*.mamba",
    "RoFormerForCausalLM": "*.attention.self",
    "RoFormerForMaskedLM": "*.attention.self",
    # A recurrence comes between the activation and the product.
    "RecurrentGemmaForCausalLM": "*.temporal_block",
}
# Layers without a rotation, for the most part.
UNREACHED = {
    "Cohere2ForCausalLM": "*.1.self_attn",
    "Cohere2MoeForCausalLM": "*.1.self_attn",
    "DeepseekV4ForCausalLM": "*.compressor",  # It needs 128 tokens.
    "EsmForMaskedLM": "*.attention.self",
    "GraniteMoeHybridForCausalLM": "*.self_attn",
    "Llama4ForCausalLM": "*.3.self_attn",
    "Llama4TextModel": "*.3.self_attn",
    "Phi4MultimodalForCausalLM": "model.embed_tokens_extend",
    "SmolLM3ForCausalLM": "*.1.self_attn",
    "Zamba2ForCausalLM": "*.self_attn",
    "AllegroTransformer3DModel": "*.attn[12] pos_embed",
    "StableAudioDiTModel": "*.attn[12]",
    # Only with other options does an add directly follow the convolution.
    "AutoencoderDC": "encoder.down_blocks.0.1 decoder.up_blocks.0.0",
    "DiTTransformer2DModel": "pos_embed",
    "HunyuanDiT2DModel": "pos_embed",
    "LatteTransformer3DModel": "pos_embed",
    "MochiTransformer3DModel": "patch_embed",
    "PixArtTransformer2DModel": "pos_embed",
    "SanaTransformer2DModel": "patch_embed",
    "SD3Transformer2DModel": "pos_embed",
}
NOTHING_TO_PATCH = [
    "AutoencoderKLKVAEAudio",
    "AutoencoderOobleck",
    "AutoencoderTiny",
    "LongCatAudioDiTVae",
    "MMAudioVAE",
    "MMAudioVocoder",
    "MiniMaxMusic3Vocoder",
]
# In bf16 their norms round after every step, as no kernel does.
KERNELS_IN_FP32_ONLY = ["AutoencoderKLLTX2Audio", "AutoencoderKLLTX2Video"]


@pytest.mark.parametrize("name", language.NAMES)
def test_transformers(name, device):
    check(language, name, device)


@pytest.mark.parametrize("name", diffusion.NAMES)
def test_diffusers(name, device, record_property):
    twins = check(diffusion, name, device)
    blocks = block_names(twins.patched)
    assert blocks
    fused = fused_blocks(twins.patched, twins.launchers)
    wholly = [block for block in fused if block not in twins.fallbacks]
    record_property("fused blocks", (name, len(fused), len(wholly), len(blocks)))


@pytest.mark.parametrize("name", autoencoders.NAMES)
def test_autoencoders_and_unets(name, device):
    if name in autoencoders.LEFT_OUT:
        pytest.skip(f"{name}: {autoencoders.LEFT_OUT[name]}")
    twins = Twins(autoencoders.build(name), device)
    check_inference(twins)
    if name in KERNELS_IN_FP32_ONLY:
        twins.check_kernels_run()
    twins.check_answers(in_fp32=name not in BF16_ONLY, in_bf16=name not in FP32_ONLY)
    if name in NOTHING_TO_PATCH:
        assert not twins.report.patched
    elif name not in KERNELS_IN_FP32_ONLY:
        twins.check_kernels_run(UNSUITED.get(name, ""), UNREACHED.get(name, ""))


@pytest.mark.parametrize("name", pipelines.NAMES)
def test_denoising_loop(name, device):
    twins = Twins(pipelines.build(name), device)
    twins.check_answers()
    twins.check_kernels_run()


def check(library, name, device):
    if name in library.LEFT_OUT:
        pytest.skip(f"{name}: {library.LEFT_OUT[name]}")
    twins = Twins(library.build(name), device)
    twins.check_answers(in_fp32=name not in BF16_ONLY, in_bf16=name not in FP32_ONLY)
    twins.check_kernels_run(UNSUITED.get(name, ""), UNREACHED.get(name, ""))
    return twins


@torch.no_grad()
def check_inference(twins):
    """In fp32. An RMS norm over channels runs its kernel only where no gradient is needed."""
    actual, expected = (twins.tiny.run(model) for model in (twins.patched, twins.stock))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert relative_error(ours, theirs) < 2e-5
