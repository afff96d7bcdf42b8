"""Diffusion transformers and UNets, whole, with the inputs that their pipelines pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models.subject import Subject, backpropagate
from benchmarks.models.weights import diffusers_model, normal

Inputs = dict[str, Any]

GUIDED_BATCH = 2  # Both halves of classifier-free guidance.
TOY_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def flux(device: torch.device, toy: bool) -> Subject:
    """FLUX.1 at 1024×1024."""
    real = {"num_layers": 19, "num_single_layers": 38}
    small = {"num_layers": 1, "num_single_layers": 0, "axes_dims_rope": (4, 6, 6), **TOY_HEADS}
    model = diffusers_model("FluxTransformer2DModel", device, **(small if toy else real))
    text, side = (8, 4) if toy else (512, 64)

    def inputs(height: int, width: int) -> Inputs:
        positions = torch.cartesian_prod(*map(torch.arange, (1, height, width)))
        return {
            "hidden_states": normal(device, 1, height * width, model.config.in_channels),
            "encoder_hidden_states": normal(device, 1, text, model.config.joint_attention_dim),
            "pooled_projections": normal(device, 1, model.config.pooled_projection_dim),
            "timestep": torch.tensor([0.5], device=device, dtype=torch.bfloat16),
            "img_ids": positions.to(device, torch.bfloat16),
            "txt_ids": torch.zeros(text, 3, device=device, dtype=torch.bfloat16),
        }

    blocks = f"{model.config.num_layers}+{model.config.num_single_layers}"
    return _transformer(model, f"{blocks} blocks, {side**2 + text} tokens", inputs, side, side)


def wan(device: torch.device, toy: bool) -> Subject:
    """Wan 2.1 1.3B on 17 frames of 480×832."""
    real = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
    small = {"num_layers": 1, "ffn_dim": 64, **TOY_HEADS}
    model = diffusers_model("WanTransformer3DModel", device, **(small if toy else real))
    text, frames, rows, columns = (8, 2, 4, 3) if toy else (512, 5, 30, 52)

    def inputs(height: int, width: int) -> Inputs:
        latents = (model.config.in_channels, frames, 2 * height, 2 * width)
        return {
            "hidden_states": normal(device, 1, *latents),
            "encoder_hidden_states": normal(device, 1, text, model.config.text_dim),
            "timestep": torch.tensor([500], device=device),
        }

    shape = f"{model.config.num_layers} blocks, {frames * rows * columns} tokens"
    return _transformer(model, shape, inputs, rows, columns)


def ltx_video(device: torch.device, toy: bool) -> Subject:
    """LTX-Video 2B on 121 frames of 480×704."""
    real = {"num_layers": 28}
    small = {"num_layers": 1, "cross_attention_dim": 32, **TOY_HEADS}
    model = diffusers_model("LTXVideoTransformer3DModel", device, **(small if toy else real))
    text, frames, rows, columns = (8, 2, 4, 3) if toy else (128, 16, 15, 22)

    def inputs(height: int, width: int) -> Inputs:
        return {
            "hidden_states": normal(device, 1, frames * height * width, model.config.in_channels),
            "encoder_hidden_states": normal(device, 1, text, model.config.caption_channels),
            "encoder_attention_mask": None,
            "timestep": torch.tensor([500], device=device),
            "num_frames": frames,
            "height": height,
            "width": width,
        }

    shape = f"{model.config.num_layers} blocks, {frames * rows * columns} tokens"
    return _transformer(model, shape, inputs, rows, columns)


def qwen_image(device: torch.device, toy: bool) -> Subject:
    """Qwen-Image at 1024×1024."""
    real = {"num_layers": 60}
    small = {"num_layers": 1, "axes_dims_rope": (4, 6, 6), **TOY_HEADS}
    model = diffusers_model("QwenImageTransformer2DModel", device, **(small if toy else real))
    text, side = (8, 4) if toy else (256, 64)

    def inputs(height: int, width: int) -> Inputs:
        return {
            "hidden_states": normal(device, 1, height * width, model.config.in_channels),
            "encoder_hidden_states": normal(device, 1, text, model.config.joint_attention_dim),
            "timestep": torch.tensor([0.5], device=device, dtype=torch.bfloat16),
            "img_shapes": [[(1, height, width)]],
        }

    shape = f"{model.config.num_layers} blocks, {side**2 + text} tokens"
    return _transformer(model, shape, inputs, side, side)


def sd15(device: torch.device, toy: bool) -> Subject:
    """Stable Diffusion 1.5, whose sizes are the class's defaults but for the text's width."""
    small = {"block_out_channels": (32,) * 4, "layers_per_block": 1, "norm_num_groups": 4}
    model = diffusers_model(
        "UNet2DConditionModel", device, cross_attention_dim=768, **(small if toy else {})
    )
    side = 8 if toy else 64
    inputs = _unet_inputs(model, device, GUIDED_BATCH, side)
    return Subject(model, f"{GUIDED_BATCH} of {8 * side}×{8 * side}", partial(_denoise, inputs))


def sdxl(device: torch.device, toy: bool) -> Subject:
    model, shape, inputs = _sdxl(device, toy, GUIDED_BATCH)
    return Subject(model, shape, partial(_denoise, inputs))


def sdxl_training(device: torch.device, toy: bool) -> Subject:
    model, shape, inputs = _sdxl(device, toy, batch=1)
    noise = torch.randn_like(inputs["sample"], dtype=torch.float32)

    def run(variant: Any) -> Tensor:
        loss = nn.functional.mse_loss(variant(**inputs).sample.float(), noise)
        return backpropagate(loss, variant, variant.conv_in.weight)

    return Subject(model.train(), shape, run)


def _sdxl(device: torch.device, toy: bool, batch: int) -> tuple[nn.Module, str, Inputs]:
    side = 8 if toy else 128
    model = diffusers_model(
        "UNet2DConditionModel",
        device,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 32, 32) if toy else (320, 640, 1280),
        layers_per_block=1 if toy else 2,
        transformer_layers_per_block=1 if toy else (1, 2, 10),
        attention_head_dim=2 if toy else (5, 10, 20),
        norm_num_groups=4 if toy else 32,
        cross_attention_dim=32 if toy else 2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    inputs = _unet_inputs(model, device, batch, side)
    inputs["added_cond_kwargs"] = {
        "text_embeds": normal(device, batch, 1280),
        "time_ids": normal(device, batch, 6),
    }
    return model, f"{batch} of {8 * side}×{8 * side}", inputs


def _unet_inputs(model: Any, device: torch.device, batch: int, side: int) -> Inputs:
    return {
        "sample": normal(device, batch, 4, side, side),
        "timestep": torch.tensor([500], device=device),
        "encoder_hidden_states": normal(device, batch, 77, model.config.cross_attention_dim),
    }


def _transformer(
    model: nn.Module, shape: str, inputs: Callable[[int, int], Inputs], height: int, width: int
) -> Subject:
    run = partial(_denoise, inputs(height, width))
    return Subject(model, shape, run, resized=partial(_denoise, inputs(height * 3 // 4, width)))


@torch.no_grad()
def _denoise(inputs: Inputs, variant: nn.Module) -> Tensor:
    return variant(**inputs).sample
