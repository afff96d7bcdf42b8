"""The layers of one module that read the same input, and that other code joins into one.

vLLM does so as it loads, and needs them under one global scale. diffusers does so when asked.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import NVFP4
from ..patching.handle import Handle, module_of
from ..quantization import search
from ..quantization.linear import QuantizedLinear
from ..quantization.recipes import Recipe
from .selection import matrix_of

# The layers that diffusers' `fuse_projections` adds, and their parts.
_JOINED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
_SETS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    _JOINED["to_qkv"],
    _JOINED["to_added_qkv"],
)


def set_of(name: str) -> str:
    """One name for all the layers that may share a scale with the module of this name."""
    parent, _, last = name.rpartition(".")
    return next((f"{parent}.{names[0]}" for names in _SETS if last in names), name)


def global_scales(modules: Iterable[nn.Module], recipes: Mapping[Any, Recipe]) -> dict[Any, Tensor]:
    """For those of the layers in `recipes` that are to share a scale in NVFP4."""
    scales = {}
    for module in modules:
        children = {name: _without_adapter(each) for name, each in module.named_children()}
        for names in _SETS:
            layers = [children[name] for name in names if name in children]
            new = [x for x in layers if x in recipes and isinstance(recipes[x].format, NVFP4)]
            if new and len(layers) > 1:
                # An interrupted call may have quantised some of them already.
                done = [x.weight_scale for x in layers if _is_in_nvfp4(x)]
                own: list[Any] = [*done, *(search.global_scale(matrix_of(x)) for x in new)]
                if not any(scale.is_meta for scale in own):
                    shared = torch.cat([scale.to(own[0].device) for scale in own]).amax(0, True)
                    scales.update(dict.fromkeys(new, shared))
    return scales


def keep_joins_quantized(modules: Iterable[nn.Module]) -> None:
    """diffusers builds a joined layer as a plain Linear, from the decoded weights of its parts."""
    for module in modules:
        can_join = hasattr(type(module), "fuse_projections")
        if can_join and any(isinstance(each, QuantizedLinear) for each in module.modules()):
            # A bound method would close a cycle, and `del model` would not free the weights.
            vars(module)["fuse_projections"] = partial(fuse_projections, Handle(module))


@torch.no_grad()
def fuse_projections(holder: Any, *args: Any, **kwargs: Any) -> None:
    """Pickles name this function."""
    module: Any = module_of(holder)
    type(module).fuse_projections(module, *args, **kwargs)
    for name, names in _JOINED.items():
        joined: Any = getattr(module, name, None)
        parts: list[Any] = [_without_adapter(getattr(module, part, None)) for part in names]
        recipes = {getattr(part, "recipe", None) for part in parts}
        if type(joined) is nn.Linear and len(recipes) == 1 and None not in recipes:
            setattr(module, name, _joined(joined, parts))


def _joined(plain: nn.Linear, parts: list[QuantizedLinear]) -> QuantizedLinear:
    """With the parts' own codes, unless they were rearranged or their global scales differ."""
    joined = QuantizedLinear(plain, parts[0].recipe.format, weight_only=parts[0].weight_only)
    if plain.weight.is_meta or not torch.equal(
        plain.weight, torch.cat([part.weight for part in parts])
    ):
        return joined
    states = [part.state_dict() for part in parts]
    entries = {}
    for name in states[0].keys() - {"bias"}:
        tensors = [state[name] for state in states]
        if name == "weight_scale" and _is_in_nvfp4(joined):
            if not all(torch.equal(tensors[0], other) for other in tensors):
                return joined
            entries[name] = tensors[0]
        elif name == "weight_scale":
            entries[name] = torch.cat(tensors)
        else:
            entries[name] = torch.cat([t.view(torch.uint8) for t in tensors]).view(tensors[0].dtype)
    joined.load_state_dict(entries, strict=False)
    return joined


def _without_adapter(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _is_in_nvfp4(layer: nn.Module) -> bool:
    return isinstance(layer, QuantizedLinear) and isinstance(layer.recipe.format, NVFP4)
