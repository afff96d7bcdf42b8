"""One call of `generate`: which of its steps run eagerly, are captured or are replayed.

The first step runs eagerly. It loads kernels and fills PyTorch's caches, and shows whether a step
changes any Python state. The second is captured, and replayed until its cache is full.
"""

from __future__ import annotations

import contextlib
import traceback
from pathlib import Path
from typing import Any, Callable, TypeVar

import torch

from . import obstacles
from .arguments import Arguments, cache_of, signature_of
from .cache import trim
from .obstacles import Obstacle
from .report import ReplayReport
from .snapshot import Snapshot
from .step import Step

Result = TypeVar("Result")

# A model may set something up in its first steps. One that goes on changing keeps state.
_MOST_CHANGES = 3
_PLUMBING = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parents[2]}/",
    contextlib.__file__,
)


class Decoding:
    """`verified` has a key for each state of the model whose masks have passed their test."""

    def __init__(
        self,
        model: Any,
        report: ReplayReport,
        verified: set[int],
        args: tuple[Any, ...],
        kwargs: Arguments,
    ) -> None:
        self._model, self._report, self._verified = model, report, verified
        self._snapshot: Snapshot | None = None
        self._signature: Arguments = {}
        self._step: Step | None = None
        self._padded_cache: Any = None
        self._changes, self._is_eager = 0, False
        report.reason = None
        try:
            obstacles.check_call(model, args, kwargs)
        except Obstacle as obstacle:
            self._give_up(obstacle)

    def __enter__(self) -> Decoding:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_step()
        cache, self._padded_cache, self._snapshot = self._padded_cache, None, None
        if cache is not None:
            trim(cache)

    def step(self, arguments: Arguments) -> Any:
        if not self._is_eager:
            try:
                if (outputs := self._replayed(arguments)) is not None:
                    return outputs
            except Obstacle as obstacle:
                self._give_up(obstacle)
        return self._model(**arguments)

    def _replayed(self, arguments: Arguments) -> Any:
        """None if this step is to run eagerly, though later ones need not."""
        if cache_of(arguments) is None:
            raise Obstacle("the steps have no DynamicCache")
        tokens = arguments.get("input_ids", arguments.get("decoder_input_ids"))
        if tokens is None or tokens.shape[1] != 1:
            # That need not last: this may be a chunk of the prompt.
            self._report.reason = "its steps take more than one token"
            return None
        self._report.reason = None
        if self._snapshot is None:
            return self._start(arguments)
        if (signature := signature_of(arguments)) != self._signature:
            names = {**signature, **self._signature}
            changed = next(n for n in names if signature.get(n, ...) != self._signature.get(n, ...))
            return self._start_again(arguments, f"the step's {changed} keeps changing")
        if self._step is None or not self._step.cache.has_room():
            # The checks of a capture repeat a step, and could not take its writes back.
            if change := self._snapshot.change() or self._snapshot.hidden_write():
                return self._start_again(arguments, f"the step keeps Python state in {change}")
            self._close_step()
            _attempt("the capture", self._capture, arguments, self._snapshot)
        assert self._step is not None
        self._step.replay(arguments)
        # A streamer or another thread may have changed the model. Looking takes no time now that
        # the GPU is busy.
        if change := self._snapshot.change():
            self._step.undo()
            return self._start_again(arguments, f"{change} keeps changing during the call")
        self._report.replayed += 1
        return self._step.keep()

    def _start(self, arguments: Arguments) -> None:
        obstacles.check_model(self._model)
        obstacles.check_cache(cache_of(arguments))
        self._signature = signature_of(arguments)
        work = "the look at the model's state"
        self._snapshot = _attempt(work, Snapshot, "model", self._model, self._model.device)

    def _start_again(self, arguments: Arguments, reason: str) -> None:
        self._close_step()
        self._changes += 1
        if self._changes > _MOST_CHANGES:
            raise Obstacle(reason)
        self._start(arguments)

    def _capture(self, arguments: Arguments, snapshot: Snapshot) -> None:
        step = self._step = Step(arguments, self._model.device)
        self._padded_cache = cache_of(arguments)
        step.capture(self._model, arguments)
        self._report.captures += 1
        full_windows = [0 < layer.window <= step.cache.length for layer in step.cache.layers]
        key = hash((snapshot.outline, arguments.get("attention_mask") is None, *full_windows))
        if step.cache.layers and key not in self._verified:
            step.check_masks(arguments)
            self._verified.add(key)
        if snapshot.has_foreign_code:
            step.check_against_eager(self._model, arguments)

    def _close_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.close()

    def _give_up(self, obstacle: Obstacle) -> None:
        self._report.reason, self._is_eager = str(obstacle), True
        self._close_step()


def _attempt(work: str, function: Callable[..., Result], *args: Any) -> Result:
    """If the error is the model's own, the eager step raises it again.

    In Python 3.12, a context manager that did this would leave a cycle that holds the model.
    """
    try:
        return function(*args)
    except Obstacle:
        raise
    except Exception as error:
        raise Obstacle(f"{work} failed {_place_of(error)}: {_summary(error)}") from None


def _place_of(error: Exception) -> str:
    """The model's line that the error came through last."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if not each.filename.startswith(_PLUMBING)]
    frame = (theirs or frames)[-1]
    return f"in {frame.name} ({Path(frame.filename).name}:{frame.lineno})"


def _summary(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    if "when stream is capturing" in first_line:
        return "it waits for the GPU"
    if "between CPU and CUDA" in first_line:
        return "it waits for a copy to or from the GPU"
    return first_line or type(error).__name__
