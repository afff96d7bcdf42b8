"""What our methods are bound to, in place of the module that holds them."""

from __future__ import annotations

import copy
import gc
import operator
import sys
import weakref
from types import FrameType
from typing import Any

from torch import nn

from .._probe.standin import Holder

# The attribute that holds an object which nothing else refers to. A second reference means that
# the module's `__dict__` has been copied, along with methods that are bound to the original.
MARK = "_normkern_mark"
_ONE_OWNER = {MARK: object()}
UNSHARED = sys.getrefcount(_ONE_OWNER.get(MARK))

_CALL = nn.Module._call_impl.__code__


class Handle(Holder):
    """It does not keep its module alive.

    A method that is bound to the module itself would close a cycle, and `del model` would leave
    the weights on the GPU.
    """

    __slots__ = ("references_searched",)

    def __init__(self, module: nn.Module) -> None:
        self.reference = weakref.ref(module)
        self.references_searched = UNSHARED

    def __getattr__(self, name: str) -> Any:
        return getattr(self.reference(), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Handle:
        return Handle(copy.deepcopy(module_of(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # It loads as the module, so a method loads as the class's method of that name.
        return operator.getitem, ([module_of(self)], 0)


def module_of(holder: Any) -> nn.Module:
    """Some libraries bind the function of a method anew, and then to the module itself."""
    module = holder.reference() if type(holder) is Handle else holder
    if module is None:
        raise ReferenceError(
            "after normkern.patch, keep a reference to the module, and not only to its forward"
        )
    return module


def meant_by(holder: Any) -> nn.Module:
    """The module for which a method was called, where others may share its `__dict__`'s values."""
    if type(holder) is not Handle:
        return holder
    caller = _module_being_called()
    if caller is not None and _has_methods_of(holder, vars(caller)):
        return caller
    module = module_of(holder)
    references = sys.getrefcount(vars(module).get(MARK))
    if MARK in vars(module) and references != holder.references_searched:
        if _has_twin(module):
            raise RuntimeError(
                f"a {type(module).__name__} was copied through its __dict__ after normkern.patch, "
                "so this call could mean either. Use copy.copy or copy.deepcopy, or patch later."
            )
        holder.references_searched = references
    return module


def _module_being_called() -> nn.Module | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _CALL:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _has_methods_of(holder: Handle, state: dict[str, Any]) -> bool:
    return getattr(state.get("__getstate__"), "__self__", None) is holder


def _has_twin(module: nn.Module) -> bool:
    """A mere snapshot of its attributes is no twin. The search takes milliseconds."""
    mark = vars(module)[MARK]
    others = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return any(each is not module and vars(each).get(MARK) is mark for each in others)
