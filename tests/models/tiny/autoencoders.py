"""Builds any autoencoder or UNet of diffusers at a tiny size: `build(name)`."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from .autoencoders_configs import CONFIGS
from .diffusion_inputs import Noise
from .model import Tiny, random_model

diffusers = pytest.importorskip("diffusers")

NAMES = sorted(
    name
    for module, names in diffusers.models._import_structure.items()
    if module.startswith(("autoencoders.", "unets."))
    for name in names
    if issubclass(getattr(diffusers.models, name), diffusers.ModelMixin)
)
LEFT_OUT = {
    "LTX2VideoDiffusionDecoderModel": "it needs FlexAttention, which has no gradients on the CPU",
    "MotionAdapter": "it has no forward, and only holds layers for UNetMotionModel",
}


@torch.no_grad()  # A weight that `weight_norm` computed with a gradient cannot be copied.
def build(name, **changes):
    """The `Tiny` of a model class. `changes` go to its constructor."""
    cls = getattr(diffusers.models, name)
    config, arguments = CONFIGS[name]
    return Tiny(
        random_model(lambda: cls(**config | changes)),
        lambda dtype: tree_map_only(Noise, lambda x: torch.randn(x.shape).to(dtype), arguments),
        [f".{part}." for part in cls._keep_in_fp32_modules or ()],
        _in_one_tile if name == "AutoencoderKLAllegro" else lambda model: model,
    )


def _in_one_tile(vae):
    """Allegro works only in tiles, whose size its constructor does not let us shrink."""
    vae.enable_tiling()
    vae.kernel = vae.stride = (4, 8, 8)
    return vae
