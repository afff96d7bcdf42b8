"""Quantises a whole model in place.

Keeping the 16-bit weights until the end would take half as much memory again, so each is freed as
soon as it is encoded, and that cannot be undone. Every step that can fail therefore comes first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .. import patching
from .._probe.experts import KnownExperts
from .._progress import Progress
from ..formats import Format
from ..patching.modules import named_modules
from ..quantization.experts import QuantizedExperts, weights_of
from ..quantization.linear import QuantizedLinear
from ..quantization.recipes import Recipe, recipe_for
from . import siblings, tying
from .checkpoints.marks import mark_configs
from .checkpoints.saving import save_as_compressed_tensors
from .choice import choose
from .report import QuantizationReport, describe
from .selection import matrix_of, output_heads

_PROGRESS_FROM_BYTES = 2**31


def quantize_model(
    model: Any,
    format: Format,
    *,
    skip: Iterable[str] = (),
    weight_only: bool | None = None,
    head: Format | None = None,
) -> QuantizationReport:
    """Runs the Linear layers and the experts of the model's blocks in `format`, in place.

    It also patches the model. `model` and `skip` are as in `patch`, but what is skipped is still
    patched. `weight_only` is as in `QuantizedLinear`, though stacked experts are always so, and
    `head` is a format for the output head. Unlike `patch`, this changes the model's weights and its
    answers. The model gets its own copy of its config, which says that it is quantised.
    """
    modules = named_modules(model)
    recipe_for(format, weight_only)  # `choose` would take None.
    choice = choose(modules, format, skip, weight_only, head)
    recipe, (chosen, experts, left) = choice.recipe, choice.selection
    assert recipe is not None

    bytes_before = _bytes(modules.values())
    patched = _convert(model, list(modules.values()), choice.recipes, choice.mixtures)
    heads = output_heads(modules)
    of_heads = {n: describe(x.recipe.name, x.weight_only) for n, x in chosen.items() if n in heads}
    counts = {name: len(modules[name].get_buffer("down_codes")) for name in experts}
    sizes = bytes_before, _bytes(modules.values()), _unquantized_share(modules.values())
    return QuantizationReport(
        recipe.name, recipe.weight_only, list(chosen), counts, of_heads, left, *sizes, patched
    )


def finish(model: Any, modules: list[nn.Module]) -> patching.Report:
    """What a model needs once its layers are of the quantised classes, with or without values."""
    mark_configs(modules)
    save_as_compressed_tensors(modules)
    siblings.keep_joins_quantized(modules)
    tying.keep_ties_working(modules)
    return patching.patch(model)


def _convert(
    model: Any,
    modules: list[nn.Module],
    recipes: dict[Any, Recipe],
    mixtures: dict[Any, tuple[KnownExperts, Recipe]],
) -> patching.Report:
    """However this ends, each layer has its 16-bit weight or its codes, and the model works."""
    new = {x: recipe for x, recipe in recipes.items() if not isinstance(x, QuantizedLinear)}
    stacks = {each: weights_of(each, known.layout) for each, (known, _) in mixtures.items()}
    _rehearse((recipe, matrix_of(layer)) for layer, recipe in new.items())
    _rehearse((mixtures[x][1], stack[0]) for x in stacks for stack in stacks[x].values())
    scales = siblings.global_scales(modules, new)
    order: list[Any] = [each for each in modules if each in new or each in mixtures]
    size = sum(w.nbytes for each in order for w in each.parameters(False) if not w.is_meta)
    is_large = size >= _PROGRESS_FROM_BYTES
    progress = Progress("normkern: quantising layers", len(order), is_shown=is_large)
    matrices = {layer: matrix_of(layer) for layer in new}
    unfinished = {module: _Original(module) for module in modules}
    try:
        for layer, recipe in recipes.items():
            if layer in new:
                QuantizedLinear.take_over(layer, matrices[layer], recipe)
            elif layer.recipe != recipe:
                layer.change_recipe(recipe)
        for module, (known, recipe) in mixtures.items():
            QuantizedExperts.take_over(module, known, recipe)
        patched = finish(model, modules)
        unfinished = {layer: unfinished[layer] for layer in order}
        for layer in order:
            if layer in new:
                layer.hold(new[layer].encode_weight(matrices.pop(layer), scales.get(layer)))
            else:
                layer.hold(stacks.pop(layer))
            del unfinished[layer]
            progress.advance()
    except BaseException:
        while unfinished:
            try:  # noqa: SIM105
                _restore(unfinished)
            except KeyboardInterrupt:
                pass  # People press Ctrl-C more than once.
        raise
    return patched


class _Original:
    """A module's class and attributes. Those of a Linear layer keep its 16-bit weight alive."""

    def __init__(self, module: nn.Module) -> None:
        self.cls, self.attributes = type(module), dict(vars(module))


def _restore(originals: dict[nn.Module, _Original]) -> None:
    """It can be repeated."""
    for module, original in list(originals.items()):
        object.__setattr__(module, "__dict__", dict(original.attributes))
        object.__setattr__(module, "__class__", original.cls)
        del originals[module]


def _rehearse(weights: Iterable[tuple[Recipe, Tensor]]) -> None:
    """Encodes one weight of each kind and discards it, to meet any error or lack of memory now."""
    for recipe, weight in {(r, w.device, w.dtype, w.shape): (r, w) for r, w in weights}.values():
        recipe.encode_weight(weight)


def _unquantized_share(modules: Iterable[nn.Module]) -> float:
    quantized, parameters = 0, set[Tensor]()
    for module in modules:
        parameters.update(module.parameters(recurse=False))
        if isinstance(module, QuantizedLinear):
            quantized += module.in_features * module.out_features
        elif isinstance(module, QuantizedExperts):
            quantized += sum(map(math.prod, module.shapes.values()))
    wide = sum(each.numel() for each in parameters if each.element_size() > 1)
    return wide / max(1, quantized + sum(each.numel() for each in parameters))


def _bytes(modules: Iterable[nn.Module]) -> int:
    tensors = {t for each in modules for t in (*each.parameters(False), *each.buffers(False))}
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
