"""Patches a small LTX-Video transformer. `nk.patch(pipeline)` does the same for a real one."""

import torch
from diffusers import LTXVideoTransformer3DModel
from torch import Tensor

import normkern as nk

torch.manual_seed(0)
like = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.bfloat16}
model = LTXVideoTransformer3DModel(num_layers=2, num_attention_heads=2, cross_attention_dim=128)
model.to(**like)
latents, text = torch.randn(1, 24, 128, **like), torch.randn(1, 8, 4096, **like)
timestep = torch.tensor([500], device=model.device)


@torch.no_grad()
def denoise() -> Tensor:
    return model(latents, text, timestep, None, num_frames=2, height=3, width=4).sample.float()


stock = denoise()
print(nk.patch(model))
print(f"relative difference {(denoise() - stock).norm() / stock.norm():.4f}")
