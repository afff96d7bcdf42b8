"""Small models of real architectures with random weights, and a call for each."""

import pytest
import torch
import transformers

from .compare import normal

TEXT = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))


def qwen3(**changes):
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**{**TEXT, **changes}))


def gemma3():
    return transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**TEXT))


def qwen3_next():
    config = transformers.Qwen3NextConfig(
        **TEXT,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
        # Every token goes to every expert, so that no rounding can change the routing.
        num_experts=2,
        num_experts_per_tok=2,
        experts_implementation="eager",
    )
    return transformers.Qwen3NextForCausalLM(config)


def t5_encoder():
    config = transformers.T5Config(vocab_size=256, d_model=64, d_ff=64, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def ltx_video():
    return pytest.importorskip("diffusers").LTXVideoTransformer3DModel(
        in_channels=16,
        out_channels=16,
        num_attention_heads=4,
        attention_head_dim=32,
        cross_attention_dim=128,
        caption_channels=32,
        num_layers=2,
    )


def flux():
    return pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=4,
        attention_head_dim=32,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )


def tokens(device):
    return torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0)).to(device)


def run_text(model):
    return model(tokens(model.device), use_cache=False).logits


def run_ltx_video(model):
    like = {"device": model.device, "dtype": model.dtype}
    return model(
        hidden_states=normal(2, 24, 16).to(**like),
        encoder_hidden_states=normal(2, 8, 32).to(**like),
        timestep=torch.tensor([100, 700], device=model.device),
        encoder_attention_mask=None,
        num_frames=2,
        height=3,
        width=4,
    ).sample


def run_flux(model):
    like = {"device": model.device, "dtype": model.dtype}
    return model(
        hidden_states=normal(2, 24, 16).to(**like),
        encoder_hidden_states=normal(2, 8, 32).to(**like),
        pooled_projections=normal(2, 32).to(**like),
        timestep=torch.tensor([0.125, 0.25], **like),
        img_ids=torch.arange(72, device=model.device).view(24, 3) % 5,
        txt_ids=torch.zeros(8, 3, dtype=torch.long, device=model.device),
    ).sample
