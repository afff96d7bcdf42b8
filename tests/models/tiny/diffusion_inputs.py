"""Makes up the arguments of a diffusers transformer from the names in its forward."""

import inspect
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

WIDTH, HEAD, TEXT, CHANNELS = 64, 32, 48, 16
BATCH, FRAMES, SIDE, TEXT_TOKENS = 2, 2, 4, 6
TOKENS = SIDE * SIDE

LAYOUTS = {
    "image": (BATCH, CHANNELS, SIDE, SIDE),
    "video": (BATCH, CHANNELS, FRAMES, SIDE, SIDE),
    "frames": (BATCH, FRAMES, CHANNELS, SIDE, SIDE),
    "tokens": (BATCH, TOKENS, CHANNELS),
    "audio": (BATCH, CHANNELS, TOKENS),
    "channels last": (BATCH, FRAMES, SIDE, SIDE, CHANNELS),
}
# By the start of the class's name. Otherwise "3D" takes a video, and the rest an image.
UNUSUAL_LAYOUTS = {
    "tokens": "LTX QwenImage Nucleus Krea2 LongCatAudio Ideogram4 MiniMaxH3 AceStep SanaWMLTX",
    "frames": "CogVideoX ConsisID AnyFlow",
    "audio": "StableAudio MiniMaxMusic3",
    "channels last": "Kandinsky",
}
# Optional in a signature, but passed by every pipeline.
USUAL = [
    "encoder_hidden_states",
    "timestep",
    "timesteps",
    "pooled_projections",
    "img_ids",
    "txt_ids",
    "img_shapes",
    "encoder_attention_mask",
    "num_frames",
    "height",
    "width",
    "guidance",
]


@dataclass(frozen=True)
class Noise:
    """Stands for a random tensor, until the model's dtype is known."""

    shape: tuple


def noise(*shape):
    return Noise(shape)


def inputs(cls, config, particular, dtype):
    """`particular` has the arguments that only this model takes, or reads in its own way."""
    parameters = dict(list(inspect.signature(cls.forward).parameters.items())[1:])
    known = _by_name(cls.__name__, parameters, config, dtype)
    wanted = [key for key, p in parameters.items() if p.default is p.empty or key in USUAL]
    if "guidance" in wanted and not config.get("guidance_embeds"):
        wanted.remove("guidance")
    arguments = {key: known[key] for key in wanted if key in known} | particular
    return tree_map_only(Noise, lambda x: torch.randn(x.shape).to(dtype), arguments)


def _layout(name, parameters):
    for layout, starts in UNUSUAL_LAYOUTS.items():
        if name.startswith(tuple(starts.split())):
            return layout
    if "txt_ids" in parameters:
        return "tokens"
    return "video" if "3D" in name else "image"


def _by_name(name, parameters, config, dtype):
    axes = len(config.get("axes_dims_rope", "thw"))
    # A caption that is not projected goes straight into the cross-attention.
    is_projected = config.get("caption_channels") or not config.get("cross_attention_dim")
    text_width = TEXT if is_projected else config["cross_attention_dim"]
    timestep = torch.tensor([0.25, 0.75], dtype=dtype)
    size = torch.full((BATCH, 2), 32.0, dtype=dtype)
    mask = torch.ones(BATCH, TEXT_TOKENS, dtype=torch.bool)
    return {
        "hidden_states": noise(*LAYOUTS[_layout(name, parameters)]),
        "audio_hidden_states": noise(BATCH, 4, CHANNELS),
        "encoder_hidden_states": noise(BATCH, TEXT_TOKENS, text_width),
        "audio_encoder_hidden_states": noise(BATCH, TEXT_TOKENS, text_width),
        "pooled_projections": noise(BATCH, TEXT),
        "image_embeds": noise(BATCH, 4, TEXT),
        "global_hidden_states": noise(BATCH, TEXT),
        "guidance": timestep * 4,
        **dict.fromkeys(["timestep", "timesteps", "timestep_r", "r_timestep", "t"], timestep),
        **dict.fromkeys(["encoder_attention_mask", "encoder_mask"], mask),
        **dict.fromkeys(["original_size", "target_size", "crop_coords"], size),
        "img_ids": torch.randint(8, (TOKENS, axes)).float(),
        "txt_ids": torch.zeros(TEXT_TOKENS, axes),
        "img_shapes": [[(1, SIDE, SIDE)]] * BATCH,
        "num_frames": FRAMES,
        "height": SIDE // FRAMES,
        "width": SIDE,
        "visual_rope_pos": [torch.arange(n) for n in (FRAMES, SIDE // 2, SIDE // 2)],
        "text_rope_pos": torch.arange(TEXT_TOKENS),
    }
