"""Gives a quantised model of transformers a `save_pretrained` in compressed-tensors' layout.

`push_to_hub`, pipelines, `Trainer` and sentence-transformers all save through that method.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...patching.handle import MARK, Handle, module_of
from ...quantization.experts import QuantizedExperts
from ...quantization.state import mismatch
from . import misreadings, saved_config
from .marks import is_of_transformers, quantized_modules
from .saved_config import Member
from .saved_names import SavedNames
from .saved_tensors import SavedTensors

# Holds a model's `_weight_conversions` once late_saving.py has taken them from transformers.
SET_ASIDE = "_normkern_weight_conversions"


def save_as_compressed_tensors(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if is_of_transformers(module) and quantized_modules(module):
            # A bound method would close a cycle, and `del model` would not free the weights.
            contents = {k: v for k, v in vars(module).items() if not callable(v) and k != MARK}
            method = partial(save_pretrained, Handle(module), type(module), contents)
            vars(module)["save_pretrained"] = method


def save_pretrained(
    holder: Any,
    cls: type,
    contents: dict[str, Any],
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    **options: Any,
) -> Any:
    """Takes the arguments of transformers' method. Pickles name this function."""
    model = _model(holder, cls, contents)
    options.update(is_main_process=is_main_process, push_to_hub=push_to_hub)
    options.update(max_shard_size=max_shard_size, variant=variant)
    save = partial(type(model).save_pretrained, model, save_directory)
    if not can_convert(model):
        return save(state_dict=state_dict, **options)

    if state_dict is not None:
        _check_entries(model, state_dict)
    state = dict(model.state_dict() if state_dict is None else state_dict)
    tensors, config = convert(model, state, options.pop("save_original_format", True))
    with described_by(model, config):
        return save(state_dict=tensors, save_original_format=False, **options)


def can_convert(model: Any) -> bool:
    """transformers saves an adapter alone, and lets another quantiser choose the state dict."""
    is_taken = any(getattr(model, key, None) for key in ("_hf_peft_config_loaded", "hf_quantizer"))
    return not is_taken and bool(quantized_modules(model))


@contextlib.contextmanager
def described_by(model: Any, config: dict[str, Any]) -> Iterator[None]:
    """Meanwhile the model's config is that of its checkpoint, with this `quantization_config`."""
    with contextlib.ExitStack() as changes:
        changes.enter_context(_setting(model.config, "quantization_config", config))
        if misreadings.has_untied_head(model) and misreadings.ties_only_its_head(model):
            for each in (model.config, model.config.get_text_config()):
                changes.enter_context(_setting(each, "tie_word_embeddings", False))
        yield


def _check_entries(model: Any, given: dict[str, Tensor]) -> None:
    """Codes are saved as bytes, so those that were cast or have another format would be noise."""
    for name, module in quantized_modules(model).items():
        own = module.state_dict(prefix=f"{name}.")
        biases = dict(module.named_parameters(name, recurse=False))
        entries = {key: given[key] for key in own.keys() - biases.keys() if key in given}
        if problem := mismatch(entries, own):
            raise ValueError(f"state_dict must be the quantised model's, but {problem}")


def _model(holder: Any, cls: type, contents: dict[str, Any]) -> Any:
    """In `from_pretrained(...).save_pretrained(...)` the model is gone, but its parts are not."""
    try:
        return module_of(holder)
    except ReferenceError:
        model: Any = object.__new__(cls)
        vars(model).update(contents)
        return model


def convert(
    model: Any, state: dict[str, Tensor], original_format: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the checkpoint's tensors and its `quantization_config`."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    if SET_ASIDE in vars(model):
        model._weight_conversions = vars(model).pop(SET_ASIDE)
    is_offloaded = any(tensor.is_meta for tensor in state.values())  # It is fetched by its name.
    names = SavedNames(model, state, original_format and not is_offloaded)
    saved, members = SavedTensors(state), []
    for name, module in quantized_modules(model).items():
        if is_experts := isinstance(module, QuantizedExperts):
            saved_as = saved.add_experts(name, module, names)
        else:
            saved.add_layer(name, module, saved_as := names.of_module(name))
        spellings = _spellings(model, name, saved_as)
        members.append(Member(spellings, module.recipe.name, module.weight_only, is_experts))
    has_blocks = saved.merge_groups_into_blocks()

    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    plain = names.of_plain_tensors(remove_tied_weights_from_state_dict(state, model))
    ignored, misreading = _ignored(model, names), next(misreadings.of(model, names), None)
    config = saved_config.build(members, has_blocks, ignored, saved.inexact_scales, misreading)
    return {**plain, **saved.tensors}, config


def _ignored(model: Any, names: SavedNames) -> Iterator[str]:
    """All that another program may take for a Linear layer, as vLLM takes routers and experts."""
    yield "lm_head"  # A model that is saved without its head may be loaded with one.
    for name, module in model.named_modules(remove_duplicate=False):
        ranks = {key: each.dim() for key, each in module.named_parameters(recurse=False)}
        has_matrix = ranks.get("weight") == 2 and not isinstance(module, nn.Embedding)
        if has_matrix or isinstance(module, nn.Linear):
            yield from _spellings(model, name, names.of_module(name))
        elif 3 in ranks.values() and "expert" in f"{name} {type(module).__name__}".lower():
            spellings = _spellings(model, name, names.of_module(name))
            yield from map(saved_config.pattern_of_experts, spellings)


def _spellings(model: Any, name: str, saved: str) -> set[str]:
    """Another class may load the checkpoint, whose names have or lack the base model's prefix."""
    prefix = f"{model.base_model_prefix}."
    return {name, saved, prefix + name if model.base_model is model else name.removeprefix(prefix)}


@contextlib.contextmanager
def _setting(config: Any, name: str, value: Any) -> Iterator[None]:
    before = dict(vars(config))
    vars(config)[name] = value
    try:
        yield
    finally:
        del vars(config)[name]
        vars(config).update({name: before[name]} if name in before else {})
