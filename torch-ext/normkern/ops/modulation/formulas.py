"""The modulation and its gradients in plain PyTorch. Results are fp32, for the caller to round."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def modulate(
    input: Tensor, scale: Tensor, addend: Tensor | None, offset: float, stepwise: bool
) -> Tensor:
    if not stepwise:
        input, scale = input.float(), scale.float()
    # Adding a zero would change the sign of a negative one.
    product = (input * (scale + offset if offset else scale)).float()
    return product if addend is None else product + addend


def stripe_sums(terms: Tensor, stripes: int) -> Tensor:
    """Of `[samples, tokens, width]`, where token t belongs to stripe `t % stripes`."""
    samples, tokens, width = terms.shape
    steps = -(-tokens // stripes)
    padded = F.pad(terms.float(), (0, 0, 0, steps * stripes - tokens))
    return padded.reshape(samples, steps, stripes, width).sum(1)
