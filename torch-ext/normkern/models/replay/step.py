"""One captured step of a model, with the tensors that it reads and writes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch.private import tree_map_only
from . import graph
from .arguments import GROWING, Arguments, cache_of, with_cache
from .cache import PaddedCache, twin_of
from .constants import with_constants_on_the_gpu
from .obstacles import Obstacle, check_attention
from .snapshot import Snapshot


class Step:
    """`replay` leaves the call's cache as it was, until `keep` or `undo` follows."""

    def __init__(self, arguments: Arguments, device: torch.device) -> None:
        self._call_cache, self._device = cache_of(arguments), device
        self.cache = PaddedCache(self._call_cache, device)
        self._inputs = {
            name: self._input_for(name, value)
            for name, value in arguments.items()
            if isinstance(value, Tensor)
        }
        self._saved_states = [torch.empty_like(state) for state in self.cache.states]
        self._graph = graph.Graph(device)
        self._outputs: Any = None

    def _input_for(self, name: str, value: Tensor) -> Tensor:
        if value.device != self._device:
            raise Obstacle(f"the step's {name} is on {value.device}, and not with the model")
        if name not in GROWING or value.shape[-1] == 1:
            return value.clone()
        if not self.cache.layers:  # A recurrent model keeps no length, and reads the last column.
            return value[..., -1:].clone()
        if value.shape[1:] != (self.cache.length + 1,):
            raise Obstacle(f"the step's {name} does not have one column for each token")
        return value.new_zeros(len(value), self.cache.end)

    def capture(self, model: Any, arguments: Arguments) -> None:
        if self.cache.layers:
            check_attention(model)
        padded = self.cache.for_model

        def run() -> Any:
            for saved, state in zip(self._saved_states, self.cache.states):
                saved.copy_(state)
            # Any thread may empty autocast's cache of weights, so a graph must not read from it.
            kind = self._device.type
            with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False):
                return model(**with_cache(arguments, padded) | self._inputs)

        before = Snapshot("cache", padded, self._device, watches_writes=False)
        try:
            self._outputs = self._graph.capture(run)
        except RuntimeError:
            self._graph.close()
            self.cache.forget_capture()
            self._outputs = self._graph.capture(lambda: with_constants_on_the_gpu(run))
        if change := before.change():
            raise Obstacle(f"the step keeps Python state in {change}")
        if any(layer.writes != 1 for layer in self.cache.layers):
            raise Obstacle("the step does not write each layer of its cache once")
        if any("attentions" in name for name in self._outputs):
            raise Obstacle("the attention weights that it returns grow at each step")

    def check_masks(self, arguments: Arguments) -> None:
        """A model may count on its cache to hold only what it should attend to."""
        self.replay(arguments)
        logits = self._outputs.logits.clone()
        self.undo()
        for layer in self.cache.layers:
            layer.disturb(self.cache.length)
        self.replay(arguments)
        self.undo()
        if not torch.equal(logits, self._outputs.logits):
            raise Obstacle("the model's masks do not hide the unused slots of a cache")

    def check_against_eager(self, model: Any, arguments: Arguments) -> None:
        """Unknown code may take a length from the shape of the keys or of the mask."""
        self.replay(arguments)
        self.undo()
        twin = twin_of(self._call_cache, self._device)
        try:
            expected = model(**with_cache(arguments, twin)).logits
        finally:
            self.undo()
        rounding = max(torch.finfo(dtype).eps for dtype in (expected.dtype, model.dtype))
        actual, expected = (
            each.float().nan_to_num(0, 0, 0) for each in (self._outputs.logits, expected)
        )
        if (actual - expected).norm() > rounding**0.5 * expected.norm():
            raise Obstacle("the model gives other logits on a cache of fixed size")

    def replay(self, arguments: Arguments) -> None:
        length = self.cache.length
        self.cache.position.fill_(length)
        for name, tensor in self._inputs.items():
            value = arguments[name]
            if value.shape == tensor.shape:
                tensor.copy_(value)
            elif self.cache.layers:
                tensor[:, : length + 1] = value
            else:
                tensor.copy_(value[..., -1:])
        self._graph.replay()

    def undo(self) -> None:
        for saved, state in zip(self._saved_states, self.cache.states):
            state.copy_(saved)

    def keep(self) -> Any:
        """The step's outputs, in memory that the next replay will not overwrite."""
        self.cache.advance()
        fields = {
            name: self._call_cache
            if value is self.cache.for_model
            else tree_map_only(Tensor, Tensor.clone, value)
            for name, value in self._outputs.items()
        }
        return type(self._outputs)(**fields)

    def close(self) -> None:
        self._outputs = None
        self._graph.close()
