"""A method that a module can hold in its own dictionary."""

from __future__ import annotations

import copy
import inspect
import weakref
from types import MethodType
from typing import Any, Callable

from torch import nn

from .._probe.isolation import never_compiled_alone


class Bound:
    """A bound method that does not keep its module alive.

    An ordinary one would close a cycle, and `del model` would leave the weights on the GPU.
    """

    __slots__ = ("__dict__", "__func__", "__weakref__", "_module", "_name")

    def __init__(self, function: Callable[..., Any], module: nn.Module, name: str) -> None:
        self.__func__, self._module, self._name = function, weakref.ref(module), name
        self.__dict__ = function.__dict__

    @never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError(f"keep a reference to a patched module, not only its {self._name}")
        return self.__func__(module, *args, **kwargs)

    def to(self, module: nn.Module) -> Bound:
        return Bound(self.__func__, module, self._name)

    @property
    def __self__(self) -> Any:
        return self._module()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__, self))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Bound:
        return self.to(copy.deepcopy(self.__self__, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # While it is being loaded, the module has only its class's method under that name.
        return getattr, (self.__self__, self._name)
