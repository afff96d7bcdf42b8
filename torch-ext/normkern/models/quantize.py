"""Quantises a whole model in place.

Keeping the 16-bit weights until the end would take half as much memory again, so each is freed as
soon as it is encoded, and that cannot be undone. Every step that can fail therefore comes first.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import patching
from ..formats import Format
from ..patching.modules import named_modules, skipped_names
from ..quantization import trial
from ..quantization.linear import QuantizedLinear
from ..quantization.recipes import Recipe, recipe_for
from .report import QuantizationReport
from .saving import mark_configs
from .selection import select

_PROGRESS_FROM_BYTES = 2**31


def quantize_model(model: Any, format: Format, *, skip: Iterable[str] = ()) -> QuantizationReport:
    """Runs the Linear layers of the model's blocks in `format`, and patches the rest, in place.

    `model` and `skip` are as in `patch`, but what is skipped is still patched. Unlike `patch`, this
    changes the model's weights and its answers, and is for inference only. The model gets its own
    copy of its config, which says that it is quantised.
    """
    recipe, modules = recipe_for(format), named_modules(model)
    _refuse_other_formats(modules, recipe)
    chosen, left = select(modules, recipe, skipped_names(modules, skip))
    layers = [each for each in dict.fromkeys(chosen.values()) if type(each) is nn.Linear]
    bytes_before = _bytes(modules.values())
    _rehearse(layers, recipe)

    originals = {module: _Original(module) for module in modules.values()}
    try:
        for layer in layers:
            QuantizedLinear.take_over(layer, recipe)
        mark_configs(modules.values())
        patched = patching.patch(model)
    except BaseException:
        for original in originals.values():
            original.restore()
        raise
    _encode({layer: originals.pop(layer) for layer in layers}, recipe)
    bytes_after = _bytes(modules.values())
    return QuantizationReport(recipe.name, list(chosen), left, bytes_before, bytes_after, patched)


class _Original:
    """A module's class and attributes. Those of a Linear layer keep its 16-bit weight alive."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.cls, self.attributes = module, type(module), dict(vars(module))

    @property
    def weight(self) -> nn.Parameter:
        return self.attributes["_parameters"]["weight"]

    def restore(self) -> None:
        self.module.__class__ = self.cls
        vars(self.module).clear()
        vars(self.module).update(self.attributes)


def _refuse_other_formats(modules: dict[str, nn.Module], recipe: Recipe) -> None:
    for module in modules.values():
        if isinstance(module, QuantizedLinear) and module.recipe != recipe:
            raise ValueError(
                f"model is already in {module.recipe.name}. "
                f"Load its 16-bit weights again to quantise it to {recipe.name}."
            )


def _rehearse(layers: list[nn.Linear], recipe: Recipe) -> None:
    """Encodes one weight of each kind and discards it, to meet any error or lack of memory now."""
    weights = (layer.weight for layer in layers)
    for weight in {(each.device, each.dtype, each.shape): each for each in weights}.values():
        trial.require(recipe, weight.device, weight.dtype)
        recipe.encode_weight(weight)


def _encode(pending: dict[Any, _Original], recipe: Recipe) -> None:
    """If this is interrupted the model still works, and a second call does the remaining layers."""
    total = len(pending)
    size = sum(each.weight.nbytes for each in pending.values() if not each.weight.is_meta)
    try:
        for done, layer in enumerate(list(pending), 1):
            layer.hold(recipe.encode_weight(pending[layer].weight))
            del pending[layer]
            if size >= _PROGRESS_FROM_BYTES:
                line = f"\rnormkern: quantised {done} of {total} layers"
                print(line, end="" if pending else "\n", file=sys.stderr, flush=True)
    finally:
        for original in pending.values():
            original.restore()


def _bytes(modules: Iterable[nn.Module]) -> int:
    tensors = {t for each in modules for t in (*each.parameters(False), *each.buffers(False))}
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
