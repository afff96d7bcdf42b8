"""Valid checkpoints that transformers would load with wrong or random weights, and no error."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...formats import MXFP4, NVFP4
from ...quantization.experts import QuantizedExperts
from ...quantization.linear import QuantizedLinear
from .marks import quantized_modules
from .saved_names import SavedNames
from .with_transformers import split_class

# It decodes experts by code of its own, which is right for no other format.
_FORMATS_OF_EXPERTS = ("FP8()", "MXFP4()")


def of(model: Any, names: SavedNames) -> Iterator[str]:
    """Each completes "transformers would misread"."""
    modules = quantized_modules(model)
    experts = {name: x for name, x in modules.items() if isinstance(x, QuantizedExperts)}
    for name, module in experts.items():
        first = names.of_experts(name, module).gate_up[0].replace("*", "0")
        is_found = names.loads_into(first, f"{name}.{module.weight_names['gate_up']}")
        if not is_found or module.recipe.name not in _FORMATS_OF_EXPERTS:
            yield f"the experts of this checkpoint, in {module.recipe.name}"

    # It assumes one format for all experts, and in 4 bits finds none that have no codes.
    if len({module.recipe.name for module in experts.values()}) > 1:
        yield "experts in several formats"
    has_four_bits = any(isinstance(x.recipe.format, (NVFP4, MXFP4)) for x in modules.values())
    stacks = (name for name, weight in model.named_parameters() if weight.dim() == 3)
    if has_four_bits and any(map(names.split_of, stacks)):
        yield "16-bit experts beside layers of 4 bits"

    if any(map(split_class, model.modules())):
        yield "Llama 4's experts, which it expects as Linear layers"
    if any("nf" in vars(module) for module in modules.values()):  # Conv1D's `out_features`.
        yield "the Conv1D layers of this checkpoint"
    if has_untied_head(model) and not ties_only_its_head(model):
        yield "this checkpoint's quantised head, which it ties to the embedding"


def has_untied_head(model: Any) -> bool:
    """Its config still says that it is tied to the embedding."""
    configs = (model.config, model.config.get_text_config())
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
    return is_tied and isinstance(model.get_output_embeddings(), QuantizedLinear)


def ties_only_its_head(model: Any) -> bool:
    """In T5 and BERT the same setting ties other weights too, so it has to stay."""
    ties = (getattr(module, "_tied_weights_keys", None) or () for module in model.modules())
    return sum(map(len, ties)) == 1
