"""What rules a replay out before a capture is tried.

PyTorch's private names: the tables of a module's hooks, and the stack of dispatch modes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from ..._probe.hooks import COMPILED_CALL
from ..._probe.tracers import is_compiled, is_traced
from . import graph

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = [getattr(every_module, f"_global{name}") for name in HOOKS]
# Its hooks only collect what a call has been asked to return, which a graph can return too.
_OUTPUT_COLLECTOR = "transformers.utils.output_capturing"
_SPECULATION = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


class Obstacle(Exception):
    """The call runs eagerly from here on. The message is the reason that the report gives."""


def check_methods(model: nn.Module, names: Iterable[str]) -> None:
    for name in names:
        own = vars(model).get(name)
        # Removing a wrapper often leaves the class's method behind as an instance attribute.
        if own is not None and own != getattr(type(model), name).__get__(model):
            raise Obstacle(f"something else has replaced the model's {name}")


def check_call(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """`generate` has other loops than its sampling one, and they make other steps."""
    configs = [*args[1:2], kwargs.get("generation_config"), model.generation_config]

    def setting(name: str) -> Any:
        values = [kwargs.get(name), *(getattr(config, name, None) for config in configs)]
        return next((value for value in values if value is not None), None)

    if (setting("num_beams") or 1) > 1:
        raise Obstacle("beam search reorders the cache at each step")
    if any(map(setting, _SPECULATION)):
        raise Obstacle("assisted generation takes steps of several tokens")
    if setting("custom_generate"):
        raise Obstacle("custom_generate has its own loop")
    if (kind := setting("cache_implementation")) not in (None, "dynamic"):
        raise Obstacle(f"the call asks for a cache of the kind {kind!r}")
    for name in ("cache", "past_key_values"):
        if kwargs.get(name) is not None:
            check_cache(kwargs[name])
    if is_traced() or torch._C._len_torch_dispatch_stack():
        raise Obstacle("a tracer or a dispatch mode is watching the call")


def check_cache(cache: Any) -> None:
    if type(cache).__name__ != "DynamicCache" or not is_stock_cache(cache):
        raise Obstacle(f"its cache is a {type(cache).__name__}, and not a DynamicCache")
    if cache.offloading:
        raise Obstacle("its cache is offloaded")


def is_stock_cache(cache_or_layer: Any) -> bool:
    return type(cache_or_layer).__module__ == "transformers.cache_utils"


def check_model(model: Any) -> None:
    if any(GLOBAL_HOOKS):
        raise Obstacle("a forward hook is registered for all modules")
    devices: set[torch.device] = set()
    for name, module in model.named_modules():
        if problem := _problem_of(module):
            raise Obstacle(f"{name or 'the model'} {problem}")
        devices.update(each.device for each in module._parameters.values() if each is not None)
    if len(devices) != 1 or getattr(model, "_tp_size", None) not in (None, 1):
        raise Obstacle("the model is spread over several devices")
    if not graph.Graph.runs_on(*devices):
        raise Obstacle(f"the model is on {devices.pop()}, and not on a CUDA GPU")
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager"):
        raise Obstacle(f"its attention is {attention!r}, and not 'sdpa' or 'eager'")


def check_attention(model: Any) -> None:
    """Old attention code finds a token's position from the number of keys, which padding changes.

    Code that serves a static cache or another library's attention cannot. transformers' own models
    with SDPA do not either, as the test of every causal LM shows.
    """
    is_tested = type(model).__module__.startswith("transformers.") and model._supports_sdpa
    if not (model._can_compile_fullgraph or model._supports_attention_backend or is_tested):
        raise Obstacle("its attention is not declared to work on a cache of fixed size")


def _problem_of(module: nn.Module) -> str | None:
    state = vars(module)
    if "_hf_hook" in state:
        return "has a hook of accelerate's, which offloads or moves it"
    for name in HOOKS:
        for hook in state[name].values():
            if getattr(hook, "__module__", None) != _OUTPUT_COLLECTOR:
                return "has a forward hook"
    is_wrapper = "_orig_mod" in module._modules
    if is_wrapper or state.get(COMPILED_CALL) or is_compiled(state.get("forward")):
        return "is compiled"
    return None
