"""The keyword arguments that `generate` gives to a step."""

from __future__ import annotations

from typing import Any

from torch import Tensor

Arguments = dict[str, Any]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# These may have a column for every token so far, and are then padded as the cache is.
GROWING = ("attention_mask", "mm_token_type_ids")


def cache_of(arguments: Arguments) -> Any:
    return next((arguments[name] for name in _CACHE_NAMES if name in arguments), None)


def with_cache(arguments: Arguments, cache: Any) -> Arguments:
    return arguments | {name: cache for name in _CACHE_NAMES if name in arguments}


def signature_of(arguments: Arguments) -> Arguments:
    """What must be the same in two steps, if one graph is to serve both."""
    return {name: _signature(value, name in GROWING) for name, value in arguments.items()}


def _signature(value: Any, grows: bool = False) -> Any:
    if isinstance(value, Tensor):
        return value.shape[:-1] if grows else value.shape, value.dtype, value.device
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [
            (key, _Same(item) if isinstance(item, Tensor) else _signature(item))
            for key, item in items
        ]
    return value if value is None or type(value) in (bool, int, float, str) else _Same(value)


class _Same:
    """It compares by identity, as a graph reads the very object that it was captured with."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
