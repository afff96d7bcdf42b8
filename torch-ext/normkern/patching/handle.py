"""What our methods are bound to, in place of the module that holds them."""

from __future__ import annotations

import copy
import operator
import weakref
from typing import Any

from torch import nn

from .._probe.isolation import never_compiled_alone


class Handle:
    """It does not keep its module alive.

    A method that is bound to the module itself would close a cycle, and `del model` would leave
    the weights on the GPU.
    """

    __slots__ = ("reference",)

    def __init__(self, module: nn.Module) -> None:
        self.reference = weakref.ref(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.reference(), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Handle:
        return Handle(copy.deepcopy(module_of(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # It loads as the module, so a method loads as the class's method of that name.
        return operator.getitem, ([module_of(self)], 0)


@never_compiled_alone
def module_of(holder: Any) -> nn.Module:
    """Some libraries bind the function of a method anew, and then to the module itself."""
    module = holder.reference() if type(holder) is Handle else holder
    if module is None:
        raise ReferenceError("keep a reference to a patched module, and not only to its forward")
    return module
