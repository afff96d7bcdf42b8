"""The sites of calls to other code that has been rewritten too."""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any, Callable

from .. import slots
from .frame import Frame
from .sites import Site

# The variable that holds the frame in rewritten code.
FRAME = "_normkern_frame"


class HelperCall(Site):
    """A method or function, of which this site has a copy that takes steps and shares the frame."""

    kind = "helper"
    copy: Callable[..., Any]

    def __init__(self, original: FunctionType, is_method: bool) -> None:
        super().__init__()
        self._original, self._code = original, original.__code__
        self.is_method = is_method

    def enter(self, frame: Frame, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_method = type(callee) is MethodType
        function = callee.__func__ if is_method else callee
        is_same = function is self._original and function.__code__ is self._code
        if is_same and is_method is self.is_method:
            receiver = (callee.__self__,) if is_method else ()
            return self.copy(*receiver, *args, **kwargs, **{FRAME: frame})
        slots.note(frame.owner, f"its {self._original.__name__} has changed")
        values = {name: frame.value(value) for name, value in kwargs.items()}
        return frame.call(callee, *map(frame.value, args), **values)


class ProcessorCall(Site):
    """An object to which a module hands itself, as diffusers' attention does to its processor.

    Users swap those, so each class is rewritten when it is first called.
    """

    kind = "processor"

    def __init__(self, rewrite: Callable[[Any, Any], slots.Method | None]) -> None:
        super().__init__()
        self._rewrite = rewrite

    def enter(self, frame: Frame, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        known, original = slots.notes(frame.owner).processors, type(callee).__call__
        if original not in known:
            known[original] = self._rewrite(callee, frame.owner)
        if known[original] is None or args[0] is not frame.owner:
            return frame.call(callee, *args, **kwargs)
        return frame.call(known[original], callee, *args, **kwargs)  # type: ignore[arg-type]
