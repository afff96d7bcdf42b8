"""What the names alone do not settle: a model's constructor options, then its forward's arguments.

The key is the class's name up to "Transformer".
"""

import torch

from .diffusion_inputs import BATCH, CHANNELS, FRAMES, SIDE, TEXT, TEXT_TOKENS, TOKENS, WIDTH, noise

STEPS = torch.tensor([250, 750])
FRAME_STEPS = STEPS[:, None].repeat(1, FRAMES)
CAPTION = noise(BATCH, TEXT_TOKENS, TEXT)
CAPTION_MASK = torch.ones(BATCH, TEXT_TOKENS, dtype=torch.long)
# For the models that pack text and image into one sequence, text first.
PACKED = TEXT_TOKENS + TOKENS
ROWS = torch.arange(PACKED)
IS_TEXT = ROWS < TEXT_TOKENS
POSITIONS = torch.stack([ROWS % 2, ROWS % 3, ROWS % 5], dim=-1)
MINIMAX = {
    "hidden_states": noise(BATCH, TOKENS, 4 * CHANNELS),
    "timestep_indices": ROWS % 2,
    "token_tags": IS_TEXT.long(),
    "position_ids": POSITIONS.float(),
    "text_indices": ROWS[IS_TEXT],
}

OVERRIDES = {
    "AceStep": (
        {"in_channels": 2 * CHANNELS, "audio_acoustic_hidden_dim": CHANNELS},
        {
            "context_latents": noise(BATCH, TOKENS, CHANNELS),
            "encoder_hidden_states": noise(BATCH, TEXT_TOKENS, WIDTH),
        },
    ),
    "AnyFlow": ({}, {"timestep": FRAME_STEPS, "r_timestep": FRAME_STEPS // 2}),
    "BriaFibo": ({}, {"text_encoder_layers": [CAPTION] * 4}),
    "BriaFibo2": (
        {"injection_layer_ids": (1,), "min_num_gist_tokens": 4, "max_num_gist_tokens": 8},
        {"encoder_hidden_states": noise(BATCH, 2, TEXT_TOKENS, TEXT)},
    ),
    # Published checkpoints of these three turn on what their classes leave off.
    "CogVideoX": (
        {"use_rotary_positional_embeddings": True},
        {
            "image_rotary_emb": tuple(
                f(torch.arange(256.0).view(8, 32)) for f in (torch.cos, torch.sin)
            )
        },
    ),
    "SD3": ({"qk_norm": "rms_norm", "dual_attention_layers": (0,)}, {}),
    "Flux": ({"guidance_embeds": True}, {}),
    # Resizing the padding mask would need torchvision.
    "Cosmos": ({"concat_padding_mask": False}, {}),
    "DiT": ({}, {"class_labels": torch.tensor([1, 2])}),
    "ErnieImage": ({}, {"text_bth": CAPTION, "text_lens": torch.full((BATCH,), TEXT_TOKENS)}),
    "GlmImage": (
        {},
        {
            "prior_token_id": torch.arange(BATCH * TOKENS // 4).view(BATCH, -1),
            "prior_token_drop": torch.zeros(BATCH, TOKENS // 4, dtype=torch.bool),
        },
    ),
    "HiDreamImage": (
        {
            "caption_channels": [TEXT, TEXT],
            "llama_layers": [0, 1, 2, 3],
            "num_routed_experts": 2,
            "axes_dims_rope": (8, 12, 12),
            "max_resolution": (SIDE, SIDE),
        },
        {
            "encoder_hidden_states_t5": CAPTION,
            "encoder_hidden_states_llama3": noise(4, BATCH, TEXT_TOKENS, TEXT),
            "pooled_embeds": noise(BATCH, TEXT),
        },
    ),
    "HunyuanDiT2DModel": (
        {"use_style_cond_and_image_meta_size": False},
        {
            "encoder_hidden_states_t5": CAPTION,
            "text_embedding_mask": CAPTION_MASK,
            "text_embedding_mask_t5": CAPTION_MASK,
        },
    ),
    "HunyuanVideo15": (
        {},
        {
            "encoder_hidden_states_2": CAPTION,
            "encoder_attention_mask_2": CAPTION_MASK,
            "image_embeds": CAPTION,
        },
    ),
    "HunyuanVideoFramepack": (
        {"has_image_proj": True, "has_clean_x_embedder": True},
        {
            "indices_latents": torch.arange(FRAMES),
            "latents_clean": noise(BATCH, CHANNELS, 1, SIDE, SIDE),
            "indices_latents_clean": torch.tensor([FRAMES]),
            "latents_history_2x": noise(BATCH, CHANNELS, 2, SIDE, SIDE),
            "indices_latents_history_2x": torch.arange(2),
            "latents_history_4x": noise(BATCH, CHANNELS, 4, SIDE, SIDE),
            "indices_latents_history_4x": torch.arange(4),
        },
    ),
    "Ideogram4": (
        {"mrope_section": (6, 5, 5)},
        {
            "hidden_states": noise(BATCH, PACKED, CHANNELS),
            "encoder_hidden_states": noise(BATCH, PACKED, TEXT),
            "position_ids": POSITIONS.repeat(BATCH, 1, 1),
            "segment_ids": torch.ones(BATCH, PACKED, dtype=torch.long),
            "indicator": torch.where(IS_TEXT, 3, 2).repeat(BATCH, 1),
        },
    ),
    "JoyImageEditPlus": (
        {},
        {
            "hidden_states": noise(BATCH, TOKENS, CHANNELS, 1, 2, 2),
            "shape_list": [[(1, SIDE, SIDE)]] * BATCH,
        },
    ),
    "Kandinsky6": ({"visual_cond": False}, {"audio_hidden_states": noise(BATCH, 4, CHANNELS)}),
    "KandinskyS2V": (
        {"audio_inject_layers": (0,)},
        {
            "hidden_states": noise(1, FRAMES, SIDE, SIDE, CHANNELS),
            "encoder_hidden_states": noise(1, TEXT_TOKENS, TEXT),
            "audio_hidden_states": noise(1, 4, CHANNELS),
            "reference_hidden_states": noise(1, 1, SIDE, SIDE, CHANNELS),
            # The memory's three scales each shrink to one token.
            "memory_hidden_states": tuple(noise(1, n, 2 * n, 2 * n, CHANNELS) for n in (4, 2, 1)),
            "timestep": STEPS[:1],
            "pooled_projections": noise(1, TEXT),
            "reference_rope_pos": [ROWS[:n] for n in (1, SIDE // 2, SIDE // 2)],
            "memory_rope_pos": ([ROWS[:1]] * 3,) * 3,
            "audio_rope_pos": ROWS[:4],
        },
    ),
    "Krea2": (
        {"num_text_layers": 2, "text_hidden_dim": WIDTH},
        {
            "encoder_hidden_states": noise(BATCH, TEXT_TOKENS, 2, WIDTH),
            "position_ids": POSITIONS,
        },
    ),
    "Latte": (
        {"caption_channels": TEXT, "cross_attention_dim": WIDTH, "norm_type": "ada_norm_single"},
        {"encoder_attention_mask": None},
    ),
    "LTX2Video": ({}, {"audio_num_frames": 4}),
    "LuminaNextDiT2DModel": (
        {},
        {
            "cross_attention_kwargs": {},
            "image_rotary_emb": torch.polar(
                torch.ones(8, 8, 16), torch.arange(1024.0).view(8, 8, 16)
            ),
        },
    ),
    "MiniMaxH3": (
        {"rope_freq_dim": 4},
        MINIMAX
        | {
            "hidden_states": noise(BATCH, TOKENS - 4, 4 * CHANNELS),
            "token_tags": IS_TEXT + 2 * (ROWS >= PACKED - 4),
            "video_indices": ROWS[TEXT_TOKENS:-4],
            "audio_indices": ROWS[-4:],
        },
    ),
    "MiniMaxH3Image": (
        {"rope_freq_dim": 4},
        MINIMAX | {"image_indices": ROWS[~IS_TEXT], "pdd_step_index": 0},
    ),
    "MiniMaxMusic3": ({}, {"encoder_hidden_states": noise(BATCH, TOKENS, 32)}),
    "MiniMaxMusic3RVQDepthDecoder": ({}, {"inputs_embeds": noise(BATCH, 8, WIDTH)}),
    "OmniGen": (
        {
            "pad_token_id": 0,
            "rope_scaling": {"short_factor": [1.0] * 16, "long_factor": [1.0] * 16},
        },
        {
            "input_ids": CAPTION_MASK.cumsum(1),
            "input_img_latents": [],
            "input_image_sizes": {},
            # The text, a token for the time, and the patches.
            "attention_mask": torch.ones(BATCH, 11, 11),
            "position_ids": torch.arange(11).repeat(BATCH, 1),
        },
    ),
    "PRX": ({"axes_dim": [16, 16]}, {}),
    "Prior": (
        {"embedding_dim": TEXT, "num_embeddings": TEXT_TOKENS},
        {"hidden_states": noise(BATCH, TEXT), "proj_embedding": noise(BATCH, TEXT)},
    ),
    "QwenImage21": (
        {},
        {
            "encoder_hidden_states": noise(BATCH, TEXT_TOKENS, TEXT),
            "img_mask": (torch.arange(TEXT_TOKENS + TOKENS // 4) >= TEXT_TOKENS).repeat(BATCH, 1),
        },
    ),
    "RFD4Proteina": (
        {
            "pair_repr_dim": 32,
            "tri_mult_c": 32,
            "dim_cond": 32,
            "feats_seq": ("xt_bb_ca", "xt_local_latents"),
            "feats_pair_repr": ("xt_bb_ca_pair_dists",),
        },
        {
            "bb_ca": noise(BATCH, 8, 3),
            "local_latents": noise(BATCH, 8, CHANNELS),
            "bb_ca_time": STEPS / 1000,
            "local_latents_time": STEPS / 1000,
            "padding_mask": torch.ones(BATCH, 8, dtype=torch.bool),
            "conditioning": {
                "is_in_context_conditioning": torch.zeros(BATCH, 8, dtype=torch.bool),
                "supports_local_latent": torch.ones(BATCH, 8, dtype=torch.bool),
            },
        },
    ),
    # Its softmax blocks round to bf16 even in fp32, and one flipped bit would exceed the tolerance.
    "SanaWM": (
        {"softmax_every_n": 0},
        {
            "timestep": FRAME_STEPS[:, None],
            "encoder_hidden_states": noise(BATCH, 1, TEXT_TOKENS, TEXT),
        },
    ),
    "SanaWMLTX2Refiner": (
        {},
        {
            "timestep": STEPS[:, None].repeat(1, TOKENS),
            "video_rotary_emb": tuple(
                f(torch.arange(2048.0).view(BATCH, TOKENS, WIDTH)) for f in (torch.cos, torch.sin)
            ),
        },
    ),
    "StableAudioDiTModel": (
        {},
        {"encoder_hidden_states": CAPTION, "global_hidden_states": noise(BATCH, 1, TEXT)},
    ),
    "T5FilmDecoder": (
        {"input_dims": CHANNELS},
        {
            "encodings_and_masks": [(noise(BATCH, TEXT_TOKENS, WIDTH), CAPTION_MASK)],
            "decoder_input_tokens": noise(BATCH, TOKENS, CHANNELS),
            "decoder_noise_time": STEPS / 1000,
        },
    ),
    "Transformer2DModel": ({"patch_size": None, "cross_attention_dim": WIDTH}, {}),
    "TransformerTemporalModel": ({}, {"encoder_hidden_states": None}),
    "WanAnimate": (
        {
            "in_channels": 2 * CHANNELS + 4,
            "image_dim": TEXT,
            "motion_encoder_channel_sizes": {"4": 16, "8": 16},
            "motion_encoder_size": 8,
            "face_encoder_hidden_dim": 32,
            "inject_face_latents_blocks": 2,
        },
        {
            "hidden_states": noise(BATCH, 2 * CHANNELS + 4, FRAMES, SIDE, SIDE),
            "encoder_hidden_states_image": CAPTION,
            "pose_hidden_states": noise(BATCH, CHANNELS, FRAMES - 1, SIDE, SIDE),
            "face_pixel_values": noise(BATCH, 3, 1, 8, 8),
        },
    ),
    "WanVACE": (
        {"vace_layers": [0], "vace_in_channels": CHANNELS},
        {"control_hidden_states": noise(BATCH, CHANNELS, FRAMES, SIDE, SIDE)},
    ),
    "ZImage": (
        {},
        {
            "x": [noise(CHANNELS, 1, SIDE, SIDE)] * BATCH,
            "cap_feats": [noise(TEXT_TOKENS, TEXT)] * BATCH,
        },
    ),
}
