"""The names under which quantised matrices are saved.

transformers saves a model under the names of its original checkpoint, which other programs expect.
Its steps know only `weight`, so they are followed here for the tensors that replace that.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ...quantization.experts import QuantizedExperts
from .marks import quantized_modules
from .with_transformers import Naming

_ENDINGS = ("", "_packed", "_scale", "_global_scale")


class ExpertNames(NamedTuple):
    """Those of one expert's Linear layers, with `*` for its number.

    With `is_original` they are transformers' own, for the first and second half of the rows.
    """

    gate_up: list[str]
    down: list[str]
    is_original: bool


class SavedNames:
    def __init__(self, model: Any, state: Iterable[str], original_format: bool) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

        self.model, names, weights = model, set(state), []
        for name, module in quantized_modules(model).items():
            if isinstance(module, QuantizedExperts):
                names.update(f"{name}.{own}" for own in module.weight_names.values())
            else:
                weights.append(f"{name}.weight")
                names.update(weights[-1] + ending for ending in _ENDINGS)
        self._loading = Naming(model, get_model_conversion_mapping(model), names)
        steps = getattr(model, "_weight_conversions", None)  # Those that loading it has used.
        if steps is None:
            steps = get_model_conversion_mapping(model, add_legacy=False)
            steps = [step for step in steps if not isinstance(step, PrefixChange)]
        self._saving = Naming(model, [step.reverse_transform() for step in steps[::-1]], ())
        self.is_original = original_format and all(map(self._is_only_renamed, weights))
        if not self.is_original:  # transformers also loads the model's own names.
            self._saving = Naming(model, [], ())

    def of_module(self, name: str) -> str:
        return self._reverse(f"{name}.weight")[0].rpartition(".")[0]

    def of_plain_tensors(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self.model, state) if self.is_original else state

    def of_experts(self, name: str, module: QuantizedExperts) -> ExpertNames:
        gate_up, down = (self.split_of(f"{name}.{own}") for own in module.weight_names.values())
        if (len(gate_up), len(down)) == (2, 1) and not module.is_transposed:
            return ExpertNames(gate_up, down, True)
        gate, up, last = (f"{name}.*.{part}_proj" for part in ("gate", "up", "down"))
        return ExpertNames([gate, up], [last], False)  # As llmcompressor names them.

    def split_of(self, stack: str) -> list[str]:
        """The layers into which transformers would split a stack, with `*` for the expert."""
        from transformers.core_model_loading import Chunk, SplitModulelist

        name, pattern = self._reverse(stack)
        converters = (x for x in self._saving.converters if pattern in x.source_patterns)
        converter = next(converters, None)
        if converter is None or "*" not in name:
            return []
        if not all(isinstance(step, (Chunk, SplitModulelist)) for step in converter.operations):
            return []
        start = name.partition("*")[0]
        ends = (pattern.partition("*")[2] for pattern in converter.target_patterns)
        return [f"{start}*{end}".removesuffix(".weight") for end in ends]

    def loads_into(self, layer: str, target: str) -> bool:
        return self._loading.rename(f"{layer}.weight") == target

    def _reverse(self, name: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        steps = self._saving.renamings, self._saving.converters
        return rename_source_key(name, *steps, reverse=True)

    def _is_only_renamed(self, weight: str) -> bool:
        saved, pattern = self._reverse(weight)
        comes_back = (self._loading.follow(saved + x) == (weight + x, None) for x in _ENDINGS)
        return pattern is None and saved.endswith(".weight") and all(comes_back)
