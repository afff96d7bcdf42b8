"""Builds any transformer of diffusers at a tiny size: `build(name)`."""

import inspect

import pytest

from .diffusion_inputs import CHANNELS, FRAMES, HEAD, SIDE, TEXT, TEXT_TOKENS, WIDTH, inputs
from .diffusion_overrides import OVERRIDES
from .model import Tiny, random_model

diffusers = pytest.importorskip("diffusers")

HEADS = WIDTH // HEAD
SIZES = {
    name: size
    for size, names in [
        (2, "num_layers num_single_layers num_hidden_layers n_layers depth dit_depth nlayers"),
        (2, "num_mmdit_layers num_single_dit_layers num_visual_blocks mmdit_layers"),
        (1, "num_refiner_layers n_refiner_layers num_text_blocks num_audio_blocks"),
        (1, "num_layerwise_text_blocks num_refiner_text_blocks"),
        (HEADS, "num_attention_heads num_heads n_heads nheads dit_heads num_cross_attention_heads"),
        (HEADS, "num_key_value_heads num_kv_heads n_kv_heads num_key_value_attention_heads"),
        (HEADS, "audio_num_attention_heads text_num_attention_heads text_num_key_value_heads"),
        (HEAD, "attention_head_dim head_dim cross_attention_head_dim audio_attention_head_dim"),
        (HEAD, "linear_head_dim d_kv"),
        (WIDTH, "hidden_size dim model_dim embed_dim dit_dim d_model caption_projection_dim"),
        (WIDTH, "cross_attention_dim audio_cross_attention_dim approximator_hidden_dim token_dim"),
        (96, "intermediate_size ffn_dim ff_dim ffn_hidden_size ff_inner_dim d_ff"),
        (96, "text_intermediate_size moe_intermediate_dim"),
        (TEXT, "joint_attention_dim text_dim text_embed_dim caption_channels cap_feat_dim"),
        (TEXT, "pooled_projection_dim text_embed_2_dim image_embed_dim image_proj_dim"),
        (TEXT, "text_in_dim in_text_dim in_text_dim2 context_in_dim dit_text_dim text_emb_dim"),
        (TEXT, "text_encoder_dim cond_token_dim global_cond_dim llm_features_dim text_hidden_dim"),
        (TEXT, "cross_attention_dim_t5 cross_attention_input_dim global_states_input_dim"),
        (32, "time_embed_dim time_dim condition_dim adaln_lora_dim adaln_dim multiple_of"),
        (32, "time_embed_hidden_dim"),
        (CHANNELS, "in_channels out_channels in_visual_dim out_visual_dim io_channels latent_dim"),
        (CHANNELS, "audio_in_channels audio_out_channels cond_in_channels in_audio_dim"),
        (SIDE, "sample_size sample_width sample_height"),
        (TEXT_TOKENS, "max_text_seq_length text_len text_len_t5"),
        (FRAMES, "sample_frames video_length"),
        (1, "temporal_compression_ratio"),
        (4, "norm_num_groups"),
        (128, "vocab_size prior_vq_quantizer_codebook_size"),
    ]
    for name in names.split()
}
# Each shares a head's columns out among the axes of the rotary embedding.
AXES = [
    "axes_dims_rope",
    "axes_dims",
    "axes_dim_rope",
    "rope_axes_dim",
    "rope_dim_list",
    "rope_dim",
]
SHARES = {2: (16, 16), 3: (8, 12, 12), 4: (8, 8, 8, 8)}
# For any other name, None turns a feature off or derives the size from the others.
NEEDED = {"in_channels": CHANNELS, "out_channels": CHANNELS, "patch_size": 2, "num_kv_heads": HEADS}

NAMES = sorted(
    name
    for module, names in diffusers.models._import_structure.items()
    if module.startswith("transformers.")
    for name in names
    if issubclass(getattr(diffusers.models, name), diffusers.ModelMixin)
)
LEFT_OUT = {
    "AnyFlowFARTransformer3DModel": "it needs FlexAttention, which has no gradients on the CPU",
    "Cosmos3OmniTransformer": "it takes a sequence that only its pipeline can pack",
    "Kandinsky6SRTransformer3DModel": "it needs FlexAttention, which has no gradients on the CPU",
    "WanAnimate2Transformer3DModel": "it takes a cache that only its pipeline can fill",
}


def build(name, **changes):
    """The `Tiny` of a model class. `changes` go to its constructor."""
    cls = getattr(diffusers.models, name)
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    config = {p.name: _shrunk(p.name, p.default) for p in parameters if p.default is not p.empty}
    options, particular = OVERRIDES.get(name.partition("Transformer")[0] or name, ({}, {}))
    config |= options | changes
    return Tiny(
        random_model(lambda: cls(**config)),
        lambda dtype: inputs(cls, config, particular, dtype),
        [f".{part}." for part in cls._keep_in_fp32_modules or ()],
    )


def _shrunk(name, default):
    if name in AXES and default is not None:
        return SHARES[len(default)]
    if default is None:
        return NEEDED.get(name)
    return SIZES.get(name, default)
