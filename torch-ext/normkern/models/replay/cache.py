"""The cache that a captured step sees: the call's own, with room for the tokens to come.

Its shapes stay the same while it fills, and its length is a tensor on the GPU, from which the model
makes its own masks. The call's cache holds views of the same memory, and is whole after every step.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...ops.cache import write_cache
from .attention import Biases, Heads
from .obstacles import Obstacle, check_cache, is_stock_cache

_ATTENTION_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_OTHER_LAYERS = {"LinearAttentionLayer", "DummyLayer"}
# Attention reads the empty slots too, and each new cache needs a capture. So the room doubles
# the length only within these limits.
_LEAST_ROOM, _MOST_ROOM = 128, 1024
_ALIGNMENT = 128  # Attention's kernels work in tiles, and some plan anew for each length.


class PaddedCache:
    """It has the positions below `end`. `for_model` is what the captured step is given."""

    def __init__(self, cache: Any, device: torch.device) -> None:
        check_cache(cache)
        for layer in cache.layers:
            _check_layer(layer)
        filled = [layer for layer in cache.layers if _has_keys(layer)]
        self._cache = cache
        self.length = int(filled[0].get_seq_length()) if filled else 0
        self.end = _end(self.length, [_window(layer) for layer in filled])
        self.position = torch.full((1,), self.length, device=device)
        self.for_model = twin_of(cache, device)
        self._biases: Biases = {}
        self.layers = [
            _PaddedLayer(layer, twin, self.length, self.end, self.position, self._biases)
            for layer, twin in zip(cache.layers, self.for_model.layers)
            # A layer that attends to an image has a length of its own, and is only read.
            if _has_keys(layer) and layer.get_seq_length() == self.length
        ]
        for layer in self.layers[:1]:
            layer.load_kernel()
        self._published = self._tensors()
        # Such as recurrent states. A step changes them in place, so only a copy can undo it.
        self.states = [each for each in _states(cache) if each.device == device]

    def has_room(self) -> bool:
        """For another step, unless something else has changed the call's cache since the last."""
        is_ours = list(map(id, self._tensors())) == list(map(id, self._published))
        return is_ours and (self.length < self.end or not self.layers)

    def forget_capture(self) -> None:
        self._biases.clear()
        for layer in self.layers:
            layer.writes = 0

    def advance(self) -> None:
        """Shows the step that was just replayed in the call's cache."""
        self.length += 1
        for layer in self.layers:
            layer.publish(self.length)
        self._published = self._tensors()

    def _tensors(self) -> list[Any]:
        found: list[Any] = []
        for layer in map(vars, self._cache.layers):
            found += layer.get("keys"), layer.get("values")
            if "conv_states" in layer:
                found += *layer["conv_states"].values(), *layer["recurrent_states"].values()
        return found


def twin_of(cache: Any, device: torch.device) -> Any:
    """It shares the tensors on the GPU. `cache` sees nothing else that a step changes in it."""
    twin = _copied(cache, device)
    twin.layers = [_copied(layer, device) for layer in cache.layers]
    return twin


def trim(cache: Any) -> None:
    """Gives the call's cache memory of its own, without the room."""
    for layer in filter(_has_keys, cache.layers):
        layer.keys = layer.keys.clone(memory_format=torch.contiguous_format)
        layer.values = layer.values.clone(memory_format=torch.contiguous_format)


class _PaddedLayer:
    """Slot i has the position `first + i`. A sliding window drops its past at each new capture."""

    def __init__(
        self, layer: Any, twin: Any, length: int, end: int, position: Tensor, biases: Biases
    ) -> None:
        self._layer, self._position, self._biases = layer, position, biases
        self.window = _window(layer)
        # A full window has a slot before it, so that `disturb` can test the model's mask.
        self.first = max(length - self.window, 0) // _ALIGNMENT * _ALIGNMENT if self.window else 0
        self.keys, self.values = (
            each.new_zeros(*each.shape[:2], end - self.first, each.shape[3])
            for each in (layer.keys, layer.values)
        )
        self.writes = 0
        self.keys[:, :, self._kept(length)] = layer.keys
        self.values[:, :, self._kept(length)] = layer.values
        self.publish(length)
        vars(twin).update(keys=self.keys, values=self.values, is_compileable=True)
        for method in (self.update, self.get_seq_length, self.get_mask_sizes):
            vars(twin)[method.__name__] = method

    def publish(self, length: int) -> None:
        kept = self._kept(length)
        self._layer.keys = self.keys.narrow(2, kept.start, kept.stop - kept.start)
        self._layer.values = self.values.narrow(2, kept.start, kept.stop - kept.start)
        if self.window:
            self._layer.cumulative_length = length

    def load_kernel(self) -> None:
        """It may have to be compiled, which must not hold a capture open. The slot is empty."""
        key, value = (torch.zeros_like(each[:, :, :1]) for each in (self.keys, self.values))
        write_cache(self.keys, self.values, key, value, self._position, self.first)

    def disturb(self, length: int) -> None:
        """Changes the slots that the next step must not attend to."""
        kept = self._kept(length)
        for each in (self.keys, self.values):
            each[:, :, : kept.start] = 8.0
            each[:, :, kept.stop + 1 :] = 8.0

    def _kept(self, length: int) -> slice:
        start = max(length - self.window + 1, 0) if self.window else 0
        return slice(start - self.first, length - self.first)

    # These three replace the methods of transformers' layer.

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Heads, Heads]:
        self.writes += 1
        key, value = _widened(key, self.keys), _widened(value, self.values)
        write_cache(self.keys, self.values, key, value, self._position, self.first)
        return Heads.of(self.keys, self._biases), Heads.of(self.values, self._biases)

    def get_seq_length(self) -> Tensor:
        return self._position[0] + self.writes

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], self.first


def _check_layer(layer: Any) -> None:
    kind = type(layer).__name__
    if kind not in _ATTENTION_LAYERS | _OTHER_LAYERS or not is_stock_cache(layer):
        raise Obstacle(f"its cache has a {kind}, whose shapes cannot be fixed")
    if getattr(layer, "record_past", False):
        raise Obstacle("its cache keeps its past, to take steps back")


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.dim() == 4


def _window(layer: Any) -> int:
    return getattr(layer, "sliding_window", 0)


def _end(length: int, windows: list[int]) -> int:
    """It stops where a window fills, since only then can the window's mask be tested."""
    room = min(max(length, _LEAST_ROOM), _MOST_ROOM)
    end = round((length + room) / _ALIGNMENT) * _ALIGNMENT
    return min([end, *(window for window in windows if window > length)])


def _widened(token: Tensor, cache: Tensor) -> Tensor:
    """As the `torch.cat` of the stock cache would, under autocast."""
    return token.to(torch.promote_types(token.dtype, cache.dtype))


def _copied(holder: Any, device: torch.device) -> Any:
    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and value.device != device:
            return value.clone()
        return copy.copy(value) if isinstance(value, (dict, list)) else value

    twin = copy.copy(holder)
    vars(twin).update({name: own(value) for name, value in vars(holder).items()})
    return twin


def _states(cache: Any) -> Iterator[Tensor]:
    for holder in (cache, *cache.layers):
        for name, value in vars(holder).items():
            if name not in ("keys", "values", "_sliding_window_tensor"):
                values = value.values() if isinstance(value, dict) else [value]
                yield from (each for each in values if isinstance(each, Tensor))
