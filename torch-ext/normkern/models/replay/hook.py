"""Sets methods on one model, through which its `generate` reaches a `Decoding`.

transformers' sampling loop runs each step after the first as `self.__call__(...)`. Unlike
`self(...)`, that finds an attribute of the instance, so no other call of the model comes here.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ...patching.modules import named_modules
from . import obstacles
from .decoding import Decoding
from .report import ReplayReport

_METHODS = {"generate": "generate", "__call__": "step", "__reduce_ex__": "reduce"}


def cudagraph(model: Any, enabled: bool = True) -> ReplayReport:
    """Makes the `generate` of `model` replay its one-token steps from a CUDA graph, in place.

    `model` is a model of transformers, or a pipeline, an adapter or a compiled module around one.
    Each call captures its own graph, so the model may change between calls. A call that cannot be
    replayed runs eagerly, and the report then says why. `enabled=False` undoes it.
    """
    models = [each for each in named_modules(model).values() if hasattr(type(each), "_sample")]
    if not models:
        kind = type(model).__name__
        raise ValueError(
            f"model must be or contain a model with transformers' generate, not {kind}"
        )
    report = ReplayReport()
    for each in models:
        remove(each)
    if not enabled:
        report.reason = "cudagraph is not enabled"
        return report
    for each in models:
        try:
            obstacles.check_methods(each, _METHODS)
            Hook(each, report).install()
            obstacles.check_model(each)
        except obstacles.Obstacle as obstacle:
            report.reason = str(obstacle)
    return report


def remove(model: nn.Module) -> None:
    for name in _METHODS:
        if isinstance(getattr(vars(model).get(name), "__self__", None), Hook):
            del vars(model)[name]


class Hook:
    """It does not keep its model alive, or `del model` would leave the weights on the GPU."""

    def __init__(self, model: nn.Module, report: ReplayReport | None = None) -> None:
        self._model = weakref.ref(model)
        self.report = report or ReplayReport()
        self._verified: set[int] = set()
        self._thread = threading.local()

    @property
    def model(self) -> Any:
        if (model := self._model()) is None:
            raise ReferenceError(
                "after normkern.cudagraph, keep a reference to the model, and not only to generate"
            )
        return model

    def install(self) -> None:
        vars(self.model).update({name: getattr(self, ours) for name, ours in _METHODS.items()})

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if is_dynamo_compiling():
            return type(model).generate(model, *args, **kwargs)
        outer = getattr(self._thread, "decoding", None)
        with Decoding(model, self.report, self._verified, args, kwargs) as decoding:
            try:
                self._thread.decoding = decoding
                return type(model).generate(model, *args, **kwargs)
            finally:
                self._thread.decoding = outer

    def step(self, *args: Any, **kwargs: Any) -> Any:
        decoding = None if is_dynamo_compiling() else getattr(self._thread, "decoding", None)
        if decoding is None or args:
            return self.model(*args, **kwargs)
        return decoding.step(kwargs)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """A copy of the model needs a hook of its own, even if it is a shallow one."""
        cls: Any = type(self.model)
        return blank_model, (cls,), cls.__reduce_ex__(self.model, protocol)[2]

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, (self.model,)


def blank_model(cls: type[nn.Module]) -> nn.Module:
    """Pickles name this function, and `Hook`. The model gets its hook along with its state."""
    model = cls.__new__(cls)

    def set_state(state: dict[str, Any]) -> None:
        del vars(model)["__setstate__"]
        cls.__setstate__(model, state)  # type: ignore[no-untyped-call]
        hook = Hook(model)
        for name, ours in _METHODS.items():
            if isinstance(getattr(state.get(name), "__self__", None), Hook):
                vars(model)[name] = getattr(hook, ours)

    vars(model)["__setstate__"] = set_state
    return model
