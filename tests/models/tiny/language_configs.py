"""Shrinks a transformers configuration by the names of its attributes."""

import inspect

from transformers import PreTrainedConfig

VOCABULARY, WIDTH, HEADS, HEAD = 128, 128, 4, 32
# Every token goes to every expert, so that no rounding can change the routing.
EXPERTS = 2

DEPTHS = [
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "encoder_layers",
    "decoder_layers",
    "depth",
    "num_decoder_layers",
    "num_encoder_layers",
    "num_blocks",
    "num_self_attends_per_block",
]
SIZES = {
    name: size
    for size, names in [
        (VOCABULARY, "vocab_size vocab_size_per_layer_input src_vocab_size decoder_vocab_size"),
        (VOCABULARY, "unpadded_vocab_size entity_vocab_size encoder_hash_byte_group_vocab"),
        (VOCABULARY, "shape_vocab_size pronunciation_vocab_size"),
        (WIDTH, "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim"),
        (WIDTH, "word_embed_proj_dim lru_width attention_hidden_size out_hidden_size"),
        (WIDTH, "input_embedding_size output_embedding_size d_latents hidden_size_global"),
        (192, "intermediate_size ffn_dim d_ff d_inner n_inner dff hidden_dim ffn_hidden_size"),
        (192, "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
        (192, "dim_ff feed_forward_size mlp_dim shared_experts_intermediate_size"),
        (192, "mlp_only_intermediate_size"),
        (64, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (64, "expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size"),
        (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads"),
        (HEADS, "encoder_attention_heads decoder_attention_heads"),
        (HEADS, "num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads"),
        (HEADS, "linear_num_value_heads linear_num_key_heads linear_num_heads index_n_heads"),
        (HEAD, "head_dim d_kv d_head dim_head kv_channels attention_head_size global_head_dim"),
        (HEAD, "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim"),
        (HEAD, "v_head_dim kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input"),
        (HEAD, "mamba_d_head mamba_head_dim swa_head_dim"),
        (HEAD // 2, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
        (8, "mamba_n_heads mamba_num_heads"),
        (16, "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size index_topk"),
        (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (EXPERTS, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k"),
        (EXPERTS, "top_k_experts zero_expert_num"),
        (2, "n_groups mamba_n_groups mamba_ngroups"),  # More than one, for the grouped norms.
        (1, "n_group num_expert_group topk_group first_k_dense_replace num_dense_layers o_groups"),
        (1, "num_codebooks"),
        (16, "num_latents"),
        (0, "num_kv_shared_layers"),
        (256, "max_position_embeddings n_positions max_seq_len"),
    ]
    for name in names.split()
}
KEY_HEADS = ["num_key_value_heads", "num_kv_heads", "num_global_key_value_heads"]
KEY_HEADS += ["swa_num_key_value_heads"]
# Some models need these, yet leave them None for a checkpoint to fill in.
NEEDED = [
    "vocab_size",
    "head_dim",
    "num_key_value_heads",
    "n_routed_experts",
    "num_experts_per_tok",
]

# By model type, what the names alone do not settle.
OVERRIDES = {
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [6, 6, 4],
            }
        }
    },
    # At the default of 1, its softmax is so sharp that fp32's own rounding shows in the result.
    "cpmant": {"init_std": 0.02},
    "dbrx": {
        "attn_config": {"kv_n_heads": HEADS // 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": WIDTH, "moe_num_experts": EXPERTS, "moe_top_k": EXPERTS},
    },
    # Dory divides its scales by `initializer_range`, which would blow up the noise that they get.
    "dory": {
        "initializer_range": 0.5,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 0,
    },
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 3},
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "funnel": {"block_sizes": [1, 1], "num_decoder_layers": 1},
    # They do not scale their scores, so the default of 512 makes the softmax as sharp as cpmant's.
    "gemma4_text": {"global_head_dim": 2 * HEAD},
    "gemma4_unified_text": {"global_head_dim": 2 * HEAD},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
        "index_num_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 2 * HEADS},
    "qwen4_exp_text": {
        "indexer_n_heads": HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "lsh"],
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 2 * WIDTH,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(default, **changes):
    """A new configuration, so that the class derives again what follows from the sizes."""
    accepted = inspect.signature(type(default).__init__).parameters
    values = {name: value for name, value in vars(default).items() if name in accepted}
    # Some classes store a size under another name than the one that their constructor takes.
    for name, stored in default.attribute_map.items():
        if name in accepted and stored in vars(default):
            values[name] = vars(default)[stored]
    tiny = _layers(values)
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            tiny[name] = shrunk(value)
        elif (size := _size(name, value, values)) is not None:
            tiny[name] = size
    return type(default)(**{**tiny, **OVERRIDES.get(default.model_type, {}), **changes})


def _size(name, value, values):
    """None leaves the attribute to its class."""
    if name == "intermediate_size" and isinstance(value, list):
        return SIZES[name]
    if type(value) is not int and not (value is None and name in NEEDED):
        return None
    if name in KEY_HEADS:
        is_grouped = value not in (None, values.get("num_attention_heads"))
        return HEADS // 2 if is_grouped else HEADS
    if name == "head_dim" and "qk_rope_head_dim" in values:
        return SIZES["qk_rope_head_dim"]  # In latent attention it is the rotary table's width.
    if name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
        return 3 + value % 13
    return SIZES.get(name) if value != 0 else None


def _layers(values):
    """Two layers, or up to four where that takes in each kind that the full model has."""
    depths = {name: values[name] for name in DEPTHS if type(values.get(name)) is int}
    depth = next(iter(depths.values()), 0)
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == depth > 2
    }
    kinds = [repr(layer) for layer in zip(*lists.values())]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    kept = kept if len(kept) > 1 else [0, 1]
    return {
        **dict.fromkeys(depths, len(kept)),
        **{name: [value[index] for index in kept] for name, value in lists.items()},
    }
