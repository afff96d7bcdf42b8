"""Gives a model the matrices that were withheld, with only a few in 16 bits at a time.

PyTorch's private names: it writes to a module's `_parameters`.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..._progress import Progress
from ...formats import FP8, MXFP4, NVFP4, Format
from ...quantization import state, trial
from ...quantization.experts import QuantizedExperts, weights_of
from ...quantization.linear import QuantizedLinear
from ...quantization.recipes import Recipe, recipe_for
from ...quantized import Quantized
from .. import siblings
from ..choice import Choice
from ..selection import is_conv1d, matrix_of, obstacle
from .sources import Reader, Source, owner_of, shape_of
from .withholding import Withheld


class Filler:
    def __init__(self, withheld: Withheld, device: torch.device, weight_only: bool | None) -> None:
        self.withheld, self.device, self.weight_only = withheld, device, weight_only
        self.model, self.experts = withheld.model, withheld.experts
        self.reader = Reader(self.model, self.experts, withheld.files, withheld.stored, device)
        self.decoded: dict[str, str] = {}

    def fill(self, choice: Choice, shows_progress: bool) -> None:
        """`choice` says how to quantise the modules that arrive in 16 bits."""
        waiting = {*choice.recipes, *choice.mixtures}
        batches = self._batches()
        progress = Progress("normkern: loading weights", len(batches), is_shown=shows_progress)
        for sources in batches:
            waiting -= set(map(self.model.get_submodule, self._receive(sources)))
            owners = {owner_of(target) for source in sources for target in source.targets}
            arrived = waiting.intersection(map(self.model.get_submodule, owners))
            parents = {self.model.get_submodule(owner_of(owner)) for owner in owners}
            self._quantize(arrived, parents, choice)
            waiting -= arrived
            progress.advance()
        # The library has loaded these, such as a head that is tied to an embedding.
        self._quantize(waiting, self.model.modules(), choice)
        if self.decoded:
            name, reason = next(iter(self.decoded.items()))
            warnings.warn(
                f"normkern decoded {len(self.decoded)} of the checkpoint's quantised modules into "
                f"the model's dtype. The first is {name}: {reason}",
                stacklevel=3,
            )

    def _batches(self) -> list[list[Source]]:
        """Layers that may share a scale are a batch. The largest go first, while there is room."""
        batches = defaultdict(list)
        for source in self.withheld.sources:
            batches[siblings.set_of(owner_of(source.targets[0]))].append(source)

        def size(sources: list[Source]) -> int:
            return sum(self.model.get_parameter(x).numel() for s in sources for x in s.targets)

        return sorted(batches.values(), key=size, reverse=True)

    def _receive(self, sources: list[Source]) -> list[str]:
        """Returns the names of the modules that the checkpoint has in a quantised form."""
        quantized: dict[str, dict[str, Quantized]] = defaultdict(dict)
        stored_as = {}
        for source in sources:
            if isinstance(self.model.get_submodule(owner_of(source.targets[0])), QuantizedLinear):
                continue  # The model has this layer under two names.
            for name, value in self.reader.read(source).items():
                if isinstance(value, Quantized):
                    quantized[owner_of(name)][name] = value
                    stored_as[owner_of(name)] = owner_of(source.keys[0])
                else:
                    self._set(name, value)
                    if self.withheld.is_quantized(source):
                        self.decoded[owner_of(name)] = "its parts cannot be joined as codes"
        for owner, weights in quantized.items():
            if owner in self.experts:
                reason = self._keep_stacks(owner, weights)
            else:
                reason = self._keep_matrix(owner, stored_as[owner], weights)
            if reason:
                self.decoded[owner] = reason
                for name, weight in weights.items():
                    self._set(name, self.reader.decoded(name, weight))
        return [owner_of(x) for s in sources if self.withheld.is_quantized(s) for x in s.targets]

    def _set(self, name: str, values: Tensor) -> None:
        owner, _, last = name.rpartition(".")
        needs_gradient = self.model.get_parameter(name).requires_grad
        self.model.get_submodule(owner)._parameters[last] = nn.Parameter(values, needs_gradient)

    def _keep_matrix(self, name: str, stored_as: str, weights: dict[str, Quantized]) -> str | None:
        """Makes a quantised layer with these codes, or says why there can be none."""
        layer: Any = self.model.get_submodule(name)
        if not (isinstance(layer, nn.Linear) or is_conv1d(layer)):
            return f"normkern has no quantised form of this {type(layer).__name__}"
        (weight,) = weights.values()
        if reason := obstacle(name, layer) or _misfit(weight):
            return reason
        scale = weight.scale
        if scale is not None and isinstance(weight.format, NVFP4):
            scale = scale.unique()
            if len(scale) > 1:
                return "its parts have different global scales"
        preference = self.withheld.schemes.of([stored_as, name]).weight_only
        matrix = matrix_of(layer)
        QuantizedLinear.take_over(layer, matrix, self._recipe(weight.format, preference, matrix))
        entries = dict(zip(state.FIELDS, (weight.data, scale, weight.block_scale)))
        given = {key: tensor for key, tensor in entries.items() if tensor is not None}
        layer.load_state_dict(given, strict=False, assign=True)
        return None

    def _keep_stacks(self, name: str, weights: dict[str, Quantized]) -> str | None:
        known = self.experts[name]
        gate_up, down = (weights.get(f"{name}.{own}") for own in known.layout.names[:2])
        if gate_up is None or down is None or gate_up.format != down.format:
            return "its projections are in different formats"
        if reason := _misfit(gate_up) or _misfit(down):
            return reason
        module: Any = self.model.get_submodule(name)
        QuantizedExperts.take_over(module, known, recipe_for(down.format, weight_only=True))
        module.hold({"gate_up": gate_up, "down": down})
        return None

    def _recipe(self, format: Format, preference: bool | None, matrix: Tensor) -> Recipe:
        """The caller's `weight_only` is an order. The checkpoint's gives way to the GPU."""
        preference = isinstance(format, MXFP4) or preference
        wanted = preference if self.weight_only is None else self.weight_only
        recipe = recipe_for(format, wanted)
        if recipe.misfit(*reversed(matrix.shape)):
            return recipe_for(format, weight_only=True)
        if self.weight_only is None and trial.failure_on(recipe, self.device, matrix.dtype):
            return recipe_for(format, weight_only=True)
        return trial.choose(format, recipe.weight_only, [(self.device, matrix.dtype)])

    def _quantize(self, modules: set[Any], parents: Iterable[nn.Module], choice: Choice) -> None:
        recipes = {layer: choice.recipes[layer] for layer in modules & choice.recipes.keys()}
        scales = siblings.global_scales(parents, recipes)
        for layer, recipe in recipes.items():
            matrix = matrix_of(layer)
            recipe = self._recipe(recipe.format, recipe.weight_only, matrix)
            QuantizedLinear.take_over(layer, matrix, recipe)
            layer.hold(recipe.encode_weight(matrix, scales.get(layer)))
        for module in modules & choice.mixtures.keys():
            known, recipe = choice.mixtures[module]
            weights = weights_of(module, known.layout)
            QuantizedExperts.take_over(module, known, recipe)
            module.hold(weights)


def _misfit(weight: Quantized) -> str | None:
    *_, rows, width = shape_of(weight)
    format, scale = weight.format, weight.scale
    group = format.group_size if isinstance(format, FP8) else None
    if group and scale is not None and scale.shape[-1] * group != width:
        return f"its scales do not each cover {group} columns"
    return recipe_for(format, weight_only=True).misfit(width, rows)
