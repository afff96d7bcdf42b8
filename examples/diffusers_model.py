"""Patches a small LTX-Video transformer, then fuses the modulation that `patch` leaves alone.

`nk.patch(pipeline)` does the first step for every component of a real pipeline.
"""

from types import MethodType

import torch
from diffusers import LTXVideoTransformer3DModel
from torch import Tensor, nn

import normkern as nk


def fused_forward(
    block: nn.Module,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    """An LTX-Video block, with one launch for each `norm(x) * (1 + scale) + shift`."""
    table = block.scale_shift_table + temb.unflatten(-1, (6, -1))
    shift1, scale1, gate1, shift2, scale2, gate2 = table.unbind(2)
    as_eager = {"weight_offset": 1.0, "rounding": "stepwise"}

    normed = nk.rmsnorm(hidden_states, scale1, block.norm1.eps, bias=shift1, **as_eager)
    x = hidden_states + block.attn1(normed, image_rotary_emb=image_rotary_emb) * gate1
    attended = block.attn2(x, encoder_hidden_states, encoder_attention_mask)
    # The residual add joins the second launch.
    normed, x = nk.add_rmsnorm(attended, x, scale2, block.norm2.eps, bias=shift2, **as_eager)
    return x + block.ff(normed) * gate2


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
print(f"patched: relative difference {(denoise() - stock).norm() / stock.norm():.4f}")

for block in model.transformer_blocks:
    block.forward = MethodType(fused_forward, block)
print(f"fused:   relative difference {(denoise() - stock).norm() / stock.norm():.4f}")
