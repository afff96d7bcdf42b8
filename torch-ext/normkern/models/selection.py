"""Decides which layers are quantised, and gives the reason for each weight that is not.

What a layer is for cannot be read from what it computes, so its role is told from its name.
"""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._probe.experts import KnownExperts, could_be_experts
from ..patching.modules import lineage
from ..quantization.experts import QuantizedExperts
from ..quantization.linear import QuantizedLinear
from ..quantization.recipes import Recipe
from . import experts

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_IS_HEAD = "it is an output head"
_SMALLEST_MATRIX = 16  # Narrower parameters are the kernels of convolutions, or rows of scales.


def _part_of_name(pattern: str) -> re.Pattern[str]:
    """Matches whole words between the dots and underscores of a module's name."""
    return re.compile(rf"(^|[._])({pattern})([._]|$)", re.IGNORECASE)


_BLOCK = re.compile(r"(^|\.)\d+\.")  # Something inside an element of a list of modules.
_HEAD = re.compile(r"(^|\.)((\w+_)?heads?|classifier)(\.|$)|^output$")
_EMBEDDING = _part_of_name("embed|embedder|embeddings?")
_ROUTER = _part_of_name("router")
_GATE = re.compile(r"(^|\.)((\w+_)?gate|gating|wg)(\.|$)")
_ADAPTER = _part_of_name("lora|modules_to_save")
_CONDITIONING = _part_of_name(
    r"adaln|mod|modulation\d?|norm\w*\.(linear|emb)|film(layer)?|temb|time_emb|timestep"
)


class LayerChoice(NamedTuple):
    chosen: dict[str, Any]
    experts: dict[str, KnownExperts | None]  # None for those that are quantised already.
    left: dict[str, str]


def select(modules: dict[str, nn.Module], recipe: Recipe, skipped: set[str]) -> LayerChoice:
    """`modules` holds every module of the model by its name."""
    distinct = set(modules.values())
    owners = Counter(id(weight) for each in distinct for weight in each.parameters(recurse=False))
    choice, heads = LayerChoice({}, {}, {}), output_heads(modules)
    for name, module in modules.items():
        if isinstance(module, QuantizedExperts):
            choice.experts[name] = None
        elif could_be_experts(module):
            if name in skipped:
                choice.left[name] = "it matches skip"
            elif any(owners[id(weight)] > 1 for weight in module.parameters(recurse=False)):
                choice.left[name] = "its weight is tied to another"
            elif isinstance(found := experts.examine(name, module, recipe), str):
                choice.left[name] = found
            else:
                choice.experts[name] = found
        elif not (isinstance(module, nn.Linear) or is_conv1d(module)):
            if _has_matrix(module):
                choice.left[name] = f"{type(module).__name__} is not an nn.Linear"
        elif isinstance(module, QuantizedLinear):
            choice.chosen[name] = module
        elif name in skipped:
            choice.left[name] = "it matches skip"
        elif reason := (
            (_IS_HEAD if name in heads else None)
            or _role(name, module, modules)
            or obstacle(name, module)
            or ("its weight is tied to another" if owners[id(module.weight)] > 1 else None)
            or recipe.misfit(*reversed(matrix_of(module).shape))
        ):
            choice.left[name] = reason
        else:
            choice.chosen[name] = module
    return choice


def output_heads(modules: dict[str, nn.Module]) -> dict[str, nn.Linear]:
    """Those that a model of transformers names as its own, or else those that are named so."""
    declared = set()
    for module in modules.values():
        with suppress(AttributeError, NotImplementedError):
            declared.add(id(module.get_output_embeddings()))  # type: ignore[operator]
    linears = {name: each for name, each in modules.items() if isinstance(each, nn.Linear)}
    heads = {name: each for name, each in linears.items() if id(each) in declared}
    return heads or {n: each for n, each in linears.items() if _role(n, each, modules) == _IS_HEAD}


def matrix_of(layer: Any) -> Tensor:
    """Its weight as `[N, K]`."""
    return layer.weight.detach().t() if is_conv1d(layer) else layer.weight


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's Linear layer, which holds its weight transposed."""
    cls = type(module)
    return (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _role(name: str, linear: nn.Module, modules: dict[str, nn.Module]) -> str | None:
    """These layers are small or run on few rows, and an error in them reaches everything."""
    # The innermost model of transformers or diffusers that holds it. Those keep their blocks in
    # lists, whereas a plain module may have no blocks at all.
    homes = [part for part in lineage(name) if hasattr(type(modules.get(part)), "from_pretrained")]
    path = name[len(homes[0]) :] if homes else name
    if _ADAPTER.search(path):
        return "it is part of an adapter"
    if _HEAD.search(path) and not _BLOCK.search(path):
        return _IS_HEAD
    if homes and not _BLOCK.search(path):
        return "it is outside the blocks"
    if homes and hasattr(modules[homes[0]], "decode"):
        return "it is in an autoencoder"
    if _is_router(name, linear, modules):
        return "it routes to experts"
    if _CONDITIONING.search(path):
        return "it computes the conditioning"
    if _EMBEDDING.search(path):
        return "it is part of an embedding"
    return None


def _is_router(name: str, linear: nn.Module, modules: dict[str, nn.Module]) -> bool:
    classes = (type(modules.get(part)).__name__ for part in lineage(name))
    if _ROUTER.search(name) or any(each.endswith("Router") for each in classes):
        return True
    # An MLP's first layer may be called `gate` too, but it does not narrow its input.
    is_narrowing = isinstance(linear, nn.Linear) and linear.out_features < linear.in_features
    return bool(_GATE.search(name)) and is_narrowing


def obstacle(name: str, linear: Any) -> str | None:
    """What would be lost or broken if the layer became a `QuantizedLinear`."""
    if is_conv1d(linear) and name.endswith("base_layer"):
        return "its adapter expects a transposed weight. Add the adapter after quantising"
    if type(linear) is not nn.Linear and not is_conv1d(linear):
        return f"{type(linear).__name__} may compute something other than nn.Linear does"
    if set(linear._parameters) != {"weight", "bias"} or linear._buffers:
        return "it has other tensors than a weight and a bias"
    if type(linear.weight) is not nn.Parameter:
        return f"its weight is a {type(linear.weight).__name__}"
    if linear.weight.dtype not in _DTYPES:
        return f"its weight is in {linear.weight.dtype}"
    if "forward" in vars(linear):
        # accelerate's hook for a model that is spread over GPUs only moves the input.
        if "_hf_hook" not in vars(linear) or "_diffusers_hook" in vars(linear):
            return "something else has replaced its forward"
        if linear.weight.is_meta:
            return "its weight is offloaded"
    return None


def _has_matrix(module: nn.Module) -> bool:
    shapes = (weight.shape for weight in module.parameters(recurse=False))
    return any(len(shape) >= 2 and min(shape[-2:]) >= _SMALLEST_MATRIX for shape in shapes)
