"""Decides which stacked experts are quantised, and gives the reason for those that are not."""

from __future__ import annotations

from torch import nn

from .._dispatch.checks import FLOATS
from .._probe.dependencies import ABSENT
from .._probe.experts import KnownExperts, experts_of
from .._probe.isolation import Skip
from .._probe.standin import attribute
from ..quantization.experts import weights_of
from ..quantization.recipes import Recipe, recipe_for


def examine(name: str, module: nn.Module, recipe: Recipe) -> KnownExperts | str:
    """What the module computes, or why it has to stay as it is."""
    if name.endswith("base_layer"):
        return "it has an adapter on its weights. Merge that before quantising"
    for weight in module.parameters(recurse=False):
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in FLOATS:
            return f"its weight is in {weight.dtype}"
        if weight.numel() == 0:
            return "its weight is empty"
        if weight.is_meta and "_hf_hook" in vars(module):
            return "its weight is offloaded"
    # accelerate's hook for a model that is spread over GPUs only moves the input.
    is_moved_only = "_hf_hook" in vars(module) and "_diffusers_hook" not in vars(module)
    if not (is_moved_only or attribute(module, "forward") is ABSENT):
        return "something else has replaced its forward"
    known = experts_of(module, while_running=False)
    if isinstance(known, Skip):
        return str(known)
    if module._buffers or set(dict(module.named_parameters())) != set(known.standin.shapes):
        return "it has other tensors than its experts' weights and biases"
    if known.takes_batches():
        return "its forward also takes batches of tokens, which the op does not"
    recipe = recipe_for(recipe.format, weight_only=True)
    for stack in weights_of(module, known.layout).values():
        if misfit := recipe.misfit(stack.shape[2], stack.shape[1]):
            return misfit
    return known
