"""What autograd needs to know about a call."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Raises for a forward-mode tangent, which the operators would silently drop."""
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    ):
        raise NotImplementedError("normkern's ops have no forward-mode derivative")
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def mark_written(*tensors: Tensor | None) -> None:
    """Bumps version counters, so that a backward pass notices if a tensor it saved has changed."""
    # A trace learns of the write from the operator's schema.
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([t for t in tensors if t is not None])
