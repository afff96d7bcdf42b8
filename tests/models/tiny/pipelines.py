"""A whole denoising loop around a tiny transformer: `build(name)`.

The prompts come as embeddings and the result stays latent, so no text encoder or VAE is needed.
"""

import inspect
from dataclasses import replace

import torch

from . import diffusion
from .diffusion import diffusers
from .diffusion_inputs import CHANNELS, TEXT, TEXT_TOKENS, TOKENS

STEPS = 4
PROMPT = (1, TEXT_TOKENS, TEXT)
MASK = torch.ones(1, TEXT_TOKENS)
# The pipeline, its transformer and scheduler, the shapes of its random arguments, and the others.
# The sizes in pixels are those that the real VAE would compress to these latents.
PIPELINES = {
    "FLUX": (
        "FluxPipeline",
        "FluxTransformer2DModel",
        lambda: diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        {"latents": (1, TOKENS, CHANNELS), "pooled_prompt_embeds": (1, TEXT)},
        {"height": 64, "width": 64},
    ),
    "Wan": (
        "WanPipeline",
        "WanTransformer3DModel",
        lambda: diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        {"latents": (1, CHANNELS, 2, 4, 4), "negative_prompt_embeds": PROMPT},
        {"height": 32, "width": 32, "num_frames": 5},
    ),
    "LTX-Video": (
        "LTXPipeline",
        "LTXVideoTransformer3DModel",
        lambda: diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        {"latents": (1, 8, CHANNELS), "negative_prompt_embeds": PROMPT},
        {
            "height": 64,
            "width": 64,
            "num_frames": 9,
            "prompt_attention_mask": MASK,
            "negative_prompt_attention_mask": MASK,
        },
    ),
}
UNUSED = ["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"]
NAMES = list(PIPELINES)


def build(name):
    """A `Tiny` whose model is the transformer, and whose `run` takes it through every step."""
    pipeline_name, transformer_name, scheduler, shapes, options = PIPELINES[name]
    cls = getattr(diffusers, pipeline_name)
    absent = {part: None for part in UNUSED if part in inspect.signature(cls).parameters}

    def around(transformer):
        pipeline = cls(transformer=transformer, scheduler=scheduler(), **absent)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def inputs(dtype):
        every_shape = {"prompt_embeds": PROMPT, **shapes}
        drawn = {key: torch.randn(shape).to(dtype) for key, shape in every_shape.items()}
        return {**drawn, **options, "num_inference_steps": STEPS, "output_type": "latent"}

    return replace(diffusion.build(transformer_name), inputs=inputs, caller=around)
