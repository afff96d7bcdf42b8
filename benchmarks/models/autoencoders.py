"""The decoders of image and video VAEs, whole."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models.subject import Subject
from benchmarks.models.weights import diffusers_model, normal


def flux(device: torch.device, toy: bool) -> Subject:
    channels, side = ((32,), 8) if toy else ((128, 256, 512, 512), 128)
    model = diffusers_model(
        "AutoencoderKL",
        device,
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
        block_out_channels=channels,
        layers_per_block=1 if toy else 2,
        latent_channels=16,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    pixels = side * 2 ** (len(channels) - 1)
    return _decoder(model, f"{pixels}×{pixels}", normal(device, 1, 16, side, side))


def wan(device: torch.device, toy: bool) -> Subject:
    small = {"base_dim": 8, "num_res_blocks": 1}
    model = diffusers_model("AutoencoderKLWan", device, **(small if toy else {}))
    frames, height, width = (2, 2, 2) if toy else (4, 60, 104)
    shape = f"{4 * frames - 3} frames of {8 * height}×{8 * width}"
    return _decoder(model, shape, normal(device, 1, model.config.z_dim, frames, height, width))


def ltx_video(device: torch.device, toy: bool) -> Subject:
    small = {
        "block_out_channels": (16,) * 4,
        "decoder_block_out_channels": (16,) * 4,
        "layers_per_block": (1,) * 5,
        "decoder_layers_per_block": (1,) * 5,
    }
    model = diffusers_model("AutoencoderKLLTXVideo", device, **(small if toy else {}))
    frames, height, width = (2, 1, 1) if toy else (7, 15, 22)
    latents = normal(device, 1, model.config.latent_channels, frames, height, width)
    return _decoder(model, f"{8 * frames - 7} frames of {32 * height}×{32 * width}", latents)


def _decoder(model: nn.Module, shape: str, latents: Tensor) -> Subject:
    @torch.no_grad()
    def run(variant: Any) -> Tensor:
        return variant.decode(latents).sample

    def compile_whole(variant: Any, backend: str) -> None:
        # The blocks differ in size, so one at a time they would get slower, dynamic-shape kernels.
        variant.decoder.compile(backend=backend)

    return Subject(model, shape, run, compile=compile_whole)
