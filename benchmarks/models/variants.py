"""The versions of a model that are compared."""

import copy
from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import normkern as nk

STOCK, SWAPPED, PATCHED = NAMES = ("stock", "F.rms_norm", "patched")


def variants(model: nn.Module) -> dict[str, nn.Module]:
    """They share their weights, so memory holds one model and all compute the same thing."""
    swapped, patched = _sharing_weights(model), _sharing_weights(model)
    for module in swapped.modules():
        if type(module).__name__.endswith("RMSNorm") and not isinstance(module, nn.RMSNorm):
            _swap(module)
    nk.patch(patched)
    return {STOCK: model, SWAPPED: swapped, PATCHED: patched}


def _swap(norm: nn.Module) -> None:
    eps = vars(norm).get("variance_epsilon") or vars(norm)["eps"]

    def forward(self: Any, x: Tensor) -> Tensor:
        return F.rms_norm(x, (x.shape[-1],), self.weight, eps)

    norm.forward = MethodType(forward, norm)


def _sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
