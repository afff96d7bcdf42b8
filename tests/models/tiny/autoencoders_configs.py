"""For each autoencoder and UNet of diffusers, the arguments of its constructor and its forward."""

import torch

from .diffusion_inputs import noise

WIDTHS, TEXT = (8, 16), 24
IMAGE = {"sample": noise(2, 3, 8, 8)}
VIDEO = {"sample": noise(1, 3, 5, 8, 8)}
STEREO = {"sample": noise(2, 2, 32)}
STEP = {"timestep": torch.tensor([20, 700])}
PROMPTED = {**STEP, "encoder_hidden_states": noise(2, 3, TEXT)}

LEVELS = {"block_out_channels": WIDTHS, "layers_per_block": 1}
GROUPED = {**LEVELS, "norm_num_groups": 2}
LATENT = {"latent_channels": 4}
CROSSED = {**GROUPED, "cross_attention_dim": TEXT}


def blocks(down, up, count=2):
    return {"down_block_types": (down,) * count, "up_block_types": (up,) * count}


def unet_blocks(suffix):
    return {
        "down_block_types": (f"CrossAttnDownBlock{suffix}", f"DownBlock{suffix}"),
        "up_block_types": (f"UpBlock{suffix}", f"CrossAttnUpBlock{suffix}"),
    }


KL_BLOCKS = blocks("DownEncoderBlock2D", "UpDecoderBlock2D")
KL = {**GROUPED, **LATENT, **KL_BLOCKS}
WAN = {
    "base_dim": 8,
    "z_dim": 4,
    "dim_mult": [1, 2, 2],
    "num_res_blocks": 1,
    "temperal_downsample": [True, True],
}
HUNYUAN = {**LEVELS, **LATENT, "spatial_compression_ratio": 2, "temporal_compression_ratio": 2}
MINIMAX = {
    **GROUPED,
    **LATENT,
    "spatial_downsample_factors": (2, 2),
    "temporal_downsample_factors": (2, 2),
    "decoder_num_layers": 1,
    "decoder_num_attention_heads": 2,
    "decoder_attention_head_dim": 24,
    "decoder_rope_dim_ratio": 0.5,
    "latents_mean": (0.0,) * 4,
    "latents_std": (1.0,) * 4,
}
LTX = {
    **LATENT,
    "block_out_channels": WIDTHS,
    "decoder_block_out_channels": WIDTHS,
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "decoder_inject_noise": (False,) * 3,
    "patch_size": 1,
}
CODEC = {"encoder_dim": 4, "encoder_rates": (2, 2), "decoder_dim": 16, "decoder_rates": (2, 2)}
BIGVGAN = {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1, 3),)}

CONFIGS = {
    "AsymmetricAutoencoderKL": (
        {
            **KL_BLOCKS,
            "down_block_out_channels": WIDTHS,
            "up_block_out_channels": WIDTHS,
            "norm_num_groups": 2,
        },
        IMAGE,
    ),
    "AutoencoderDC": (
        {
            **LATENT,
            "attention_head_dim": 8,
            "encoder_block_types": ("ResBlock", "EfficientViTBlock"),
            "decoder_block_types": ("ResBlock", "EfficientViTBlock"),
            "encoder_block_out_channels": WIDTHS,
            "decoder_block_out_channels": WIDTHS,
            "encoder_layers_per_block": (1, 1),
            "decoder_layers_per_block": (1, 1),
            "encoder_qkv_multiscales": ((), (5,)),
            "decoder_qkv_multiscales": ((), (5,)),
        },
        IMAGE,
    ),
    "AutoencoderKL": ({**KL, "sample_size": 8}, IMAGE),
    "AutoencoderKLAllegro": (
        {
            **GROUPED,
            **blocks("AllegroDownBlock3D", "AllegroUpBlock3D"),
            "temporal_downsample_blocks": (True, False),
            "temporal_upsample_blocks": (True, False),
            "temporal_compression_ratio": 2,
        },
        {"sample": noise(1, 3, 4, 8, 8)},
    ),
    "AutoencoderKLCogVideoX": (
        {**GROUPED, **LATENT, **blocks("CogVideoXDownBlock3D", "CogVideoXUpBlock3D")},
        VIDEO,
    ),
    "AutoencoderKLCosmos": (
        {
            **LATENT,
            "encoder_block_out_channels": (8, 16, 16),
            "decode_block_out_channels": (8, 16, 16),
            "num_layers": 1,
            "patch_size": 2,
            "spatial_compression_ratio": 4,
            "temporal_compression_ratio": 4,
        },
        {"sample": noise(2, 3, 5, 8, 8)},
    ),
    "AutoencoderKLFlux2": (KL, IMAGE),
    "AutoencoderKLHunyuanImage": (
        {
            **LEVELS,
            **LATENT,
            "spatial_compression_ratio": 2,
            "block_out_channels": (32, 64),
            "in_channels": 3,
            "out_channels": 3,
            "sample_size": 8,
        },
        {"sample": noise(1, 3, 4, 4)},
    ),
    "AutoencoderKLHunyuanImageRefiner": (HUNYUAN, VIDEO),
    "AutoencoderKLHunyuanVideo": (
        {
            **GROUPED,
            **LATENT,
            **blocks("HunyuanVideoDownBlock3D", "HunyuanVideoUpBlock3D", 4),
            "block_out_channels": (8,) * 4,
        },
        VIDEO,
    ),
    "AutoencoderKLHunyuanVideo15": (HUNYUAN, VIDEO),
    "AutoencoderKLKVAE": (
        {
            "channels": 32,
            "num_enc_blocks": 1,
            "num_dec_blocks": 1,
            "z_channels": 4,
            "ch_mult": (1, 2),
        },
        {"sample": noise(1, 3, 4, 4)},
    ),
    "AutoencoderKLKVAEAudio": (
        {**CODEC, "latent_dim": 16, "codebook_dim": 4, "attn_num_heads": 2},
        {"sample": noise(2, 1, 32)},
    ),
    "AutoencoderKLKVAEVideo": (
        {
            "ch": 32,
            "ch_mult": (1, 2),
            "num_res_blocks": 1,
            "z_channels": 4,
            "temporal_compress_times": 2,
        },
        {"sample": noise(1, 3, 3, 4, 4)},
    ),
    "AutoencoderKLLTX2Audio": (
        {"base_channels": 8, "ch_mult": (1, 2, 2), "num_res_blocks": 1, "mel_bins": 8},
        {"sample": noise(2, 2, 9, 8)},
    ),
    "AutoencoderKLLTX2Video": (
        {
            **LTX,
            "down_block_types": ("LTX2VideoDownBlock3D",) * 2,
            "block_out_channels": (16, 32),
            "decoder_block_out_channels": (16, 32),
            "spatio_temporal_scaling": (True, True),
            "decoder_spatio_temporal_scaling": (True, True),
            "downsample_type": ("spatial", "spatiotemporal"),
            "upsample_type": ("spatiotemporal",) * 2,
            "upsample_residual": (True, True),
            "upsample_factor": (2, 2),
        },
        VIDEO,
    ),
    "AutoencoderKLLTXVideo": (
        {
            **LTX,
            "down_block_types": ("LTXVideoDownBlock3D",) * 2,
            "spatio_temporal_scaling": (True, False),
            "decoder_spatio_temporal_scaling": (True, False),
            "decoder_block_out_channels": (8, 8),
            "timestep_conditioning": True,
        },
        {**VIDEO, "temb": noise(1)},
    ),
    "AutoencoderKLMagvit": (
        {**GROUPED, **LATENT, **blocks("SpatialTemporalDownBlock3D", "SpatialTemporalUpBlock3D")},
        VIDEO,
    ),
    "AutoencoderKLMiniMaxH3": (MINIMAX, {"sample": noise(1, 3, 22, 8, 8)}),
    "AutoencoderKLMiniMaxH3Audio": (
        {
            **CODEC,
            **LATENT,
            **BIGVGAN,
            "latent_dim": 16,
            "num_attention_heads": 2,
            "decoder_kernel_sizes": (4, 4),
        },
        {"sample": noise(2, 1, 32)},
    ),
    "AutoencoderKLMiniMaxH3Image": (MINIMAX, IMAGE),
    "AutoencoderKLMochi": (
        {
            "encoder_block_out_channels": (32, 32),
            "decoder_block_out_channels": (32, 32),
            "layers_per_block": (1, 1, 1),
            "temporal_expansions": (2,),
            "spatial_expansions": (2,),
            "add_attention_block": (False, True, True),
        },
        {"sample": noise(1, 3, 3, 8, 8)},
    ),
    "AutoencoderKLPH3Image": (MINIMAX, {"sample": noise(1, 3, 1, 8, 8)}),
    "AutoencoderKLQwenImage": (WAN, VIDEO),
    "AutoencoderKLQwenImage21": ({**WAN, "decoder_base_dim": 8}, {"sample": noise(1, 4, 1, 8, 8)}),
    "AutoencoderKLTemporalDecoder": (
        {"block_out_channels": (32,)},
        {"sample": noise(2, 3, 4, 4), "num_frames": 2},
    ),
    "AutoencoderKLWan": ({**WAN, "scale_factor_spatial": 4}, VIDEO),
    "AutoencoderOobleck": (
        {
            "encoder_hidden_size": 8,
            "downsampling_ratios": [2, 2],
            "channel_multiples": [1, 2],
            "decoder_channels": 8,
            "decoder_input_channels": 4,
        },
        STEREO,
    ),
    "AutoencoderRAE": (
        {
            "encoder_hidden_size": 64,
            "encoder_patch_size": 14,
            "encoder_num_hidden_layers": 1,
            "encoder_input_size": 28,
            "decoder_hidden_size": 32,
            "decoder_num_hidden_layers": 1,
            "decoder_num_attention_heads": 2,
            "decoder_intermediate_size": 48,
            "patch_size": 4,
        },
        IMAGE,
    ),
    "AutoencoderSAME": (
        {
            "patch_size": 4,
            "encoder_channels": 32,
            "encoder_c_mults": (2,),
            "encoder_strides": (2,),
            "encoder_transformer_depths": (1,),
            "latent_dim": 8,
            "dim_heads": 32,
        },
        STEREO,
    ),
    "AutoencoderTiny": (
        {
            "encoder_block_out_channels": (8, 8),
            "decoder_block_out_channels": (8, 8),
            "num_encoder_blocks": (1, 1),
            "num_decoder_blocks": (1, 1),
        },
        IMAGE,
    ),
    "AutoencoderVidTok": ({"ch": 8, "ch_mult": [1, 2, 2], "num_res_blocks": 1}, VIDEO),
    "ConsistencyDecoderVAE": (
        {
            "encoder_block_out_channels": WIDTHS,
            "encoder_down_block_types": ("DownEncoderBlock2D",) * 2,
            "encoder_layers_per_block": 1,
            "encoder_norm_num_groups": 2,
            "decoder_block_out_channels": WIDTHS,
            "decoder_down_block_types": ("ResnetDownsampleBlock2D",) * 2,
            "decoder_up_block_types": ("ResnetUpsampleBlock2D",) * 2,
            "decoder_layers_per_block": 1,
            "decoder_norm_num_groups": 2,
        },
        IMAGE,
    ),
    "Cosmos3AVAEAudioTokenizer": (
        {
            "vocoder_input_dim": 4,
            "dec_dim": 8,
            "dec_c_mults": (1, 2),
            "dec_strides": (2, 4),
            "enc_dim": 8,
            "enc_intermediate_dim": 16,
            "enc_num_blocks": 1,
            "enc_n_fft": 8,
            "enc_hop_length": 2,
            "enc_latent_dim": 8,
            "enc_c_mults": (1, 2),
            "enc_strides": (2, 2),
        },
        STEREO,
    ),
    "DreamLiteUNetModel": (
        {**CROSSED, "block_out_channels": (8, 16, 16), "attention_head_dim": 2},
        {"sample": noise(2, 4, 8, 8), **PROMPTED},
    ),
    "I2VGenXLUNet": (
        {**CROSSED, **unet_blocks("3D"), "attention_head_dim": 4},
        {
            "sample": noise(2, 4, 2, 4, 4),
            **PROMPTED,
            "fps": torch.tensor([8, 16]),
            "image_latents": noise(2, 4, 2, 4, 4),
            "image_embeddings": noise(2, TEXT),
        },
    ),
    "Kandinsky3UNet": (
        {
            "time_embedding_dim": 16,
            "groups": 2,
            "attention_head_dim": 8,
            "layers_per_block": 2,
            "block_out_channels": (16, 32),
            "cross_attention_dim": 16,
            "encoder_hid_dim": TEXT,
        },
        {"sample": noise(2, 4, 4, 4), **PROMPTED, "encoder_attention_mask": torch.ones(2, 3)},
    ),
    "Kandinsky6SRVAE": (
        {
            **LATENT,
            "encoder_block_out_channels": (8, 8, 16),
            "decoder_block_out_channels": (8, 8, 16),
            "layers_per_block": 1,
            "temporal_compression_ratio": 2,
        },
        VIDEO,
    ),
    "LongCatAudioDiTVae": (
        {
            "channels": 4,
            "c_mults": [1, 2],
            "strides": [2, 2],
            "latent_dim": 4,
            "encoder_latent_dim": 8,
        },
        {"sample": noise(2, 1, 32)},
    ),
    "MMAudioVAE": (
        {
            **LATENT,
            "mel_bins": 80,
            "hidden_channels": 8,
            "channel_multipliers": (1, 2),
            "layers_per_block": 1,
            "n_fft": 256,
            "hop_length": 64,
        },
        {"sample": noise(2, 512)},
    ),
    "MMAudioVocoder": (
        {
            **BIGVGAN,
            "num_mels": 8,
            "upsample_initial_channel": 16,
            "upsample_rates": (2, 2),
            "upsample_kernel_sizes": (4, 4),
        },
        {"mel": noise(2, 8, 8)},
    ),
    "MiniMaxMusic3Vocoder": (
        {**LATENT, "decoder_input_dim": 8, "decoder_hidden_dim": 16, "upsampling_ratios": (2, 2)},
        {"latents": noise(2, 4, 8)},
    ),
    "RFD4ProteinaAutoencoder": (
        {
            "atom37_mask": [[True] * 37] * 4,
            "allowed_residue_types": [[True] * 4] * 7,
            "n_residue_types": 4,
            "latent_dim": 8,
            "nlayers": 1,
            "token_dim": 32,
            "nheads": 2,
            "dim_cond": 16,
            "pair_repr_dim": 16,
        },
        {
            "z_latent": noise(2, 6, 8),
            "ca_coors_nm": noise(2, 6, 3),
            "padding_mask": torch.ones(2, 6, dtype=torch.bool),
            "token_type": torch.zeros(2, 6, dtype=torch.long),
            "conditioning": {
                "is_in_context_conditioning": torch.zeros(2, 6, dtype=torch.bool),
                "supports_local_latent": torch.ones(2, 6, dtype=torch.bool),
            },
        },
    ),
    "StableCascadeUNet": (
        {
            "in_channels": 4,
            "out_channels": 4,
            "timestep_ratio_embedding_dim": 8,
            "conditioning_dim": 16,
            "block_out_channels": (16, 16),
            "num_attention_heads": (2, 2),
            "down_num_layers_per_block": (1, 1),
            "up_num_layers_per_block": (1, 1),
            "clip_text_pooled_in_channels": TEXT,
        },
        {
            "sample": noise(2, 4, 4, 4),
            "timestep_ratio": noise(2),
            "clip_text_pooled": noise(2, 1, TEXT),
        },
    ),
    "UNet1DModel": (
        {"block_out_channels": (32, 32, 32), "extra_in_channels": 64},
        {"sample": noise(2, 2, 32), **STEP},
    ),
    "UNet2DConditionModel": (
        {**CROSSED, **unet_blocks("2D"), "attention_head_dim": 2},
        {"sample": noise(2, 4, 8, 8), **PROMPTED},
    ),
    "UNet2DModel": (
        {
            **GROUPED,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        {**IMAGE, **STEP},
    ),
    "UNet3DConditionModel": (
        {**CROSSED, **unet_blocks("3D"), "attention_head_dim": 4},
        {"sample": noise(2, 4, 2, 4, 4), **PROMPTED},
    ),
    "UNetMotionModel": (
        {
            **CROSSED,
            **unet_blocks("Motion"),
            "num_attention_heads": 2,
            "motion_num_attention_heads": 2,
        },
        {"sample": noise(2, 4, 2, 4, 4), **STEP, "encoder_hidden_states": noise(4, 3, TEXT)},
    ),
    "UNetSpatioTemporalConditionModel": (
        {
            **unet_blocks("SpatioTemporal"),
            "block_out_channels": (32, 32),
            "layers_per_block": 1,
            "cross_attention_dim": TEXT,
            "num_attention_heads": 2,
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 24,
        },
        {"sample": noise(2, 2, 8, 4, 4), **PROMPTED, "added_time_ids": noise(2, 3)},
    ),
    "UVit2DModel": (
        {
            "hidden_size": 32,
            "cond_embed_dim": 16,
            "micro_cond_encode_dim": 4,
            "micro_cond_embed_dim": 8,
            "encoder_hidden_size": TEXT,
            "vocab_size": 32,
            "codebook_size": 16,
            "in_channels": 16,
            "block_out_channels": 16,
            "num_res_blocks": 1,
            "block_num_heads": 2,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 48,
        },
        {
            "input_ids": torch.arange(32).view(2, 4, 4),
            "encoder_hidden_states": noise(2, 3, TEXT),
            "pooled_text_emb": noise(2, 16),
            "micro_conds": noise(2, 2),
        },
    ),
    "VQModel": (KL, IMAGE),
}
