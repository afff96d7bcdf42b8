"""The site of a call to one of the model's rotary functions."""

from __future__ import annotations

from typing import Any

import torch

from ..._probe.isolation import Skip
from ..._probe.rotary_calls import rotary_call
from .. import slots
from ..rules.roles import Rotation
from .frame import Frame, Step
from .sites import Site, preview


class RotationCall(Site):
    """It stands for the call's first result, and `second` for the keys beside those queries."""

    kind = "rotation"

    def __init__(self, second: RotationCall | None = None) -> None:
        super().__init__()
        self.second = second

    def enter(self, frame: Frame, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        previews = [preview(frame, arg) if type(arg) is Step else arg for arg in args]
        tensors: list[Any] = []
        call = _hub_kernel(frame) or rotary_call(callee, previews, kwargs, tensors)
        if isinstance(call, Skip):
            slots.note(frame.owner, f"its rotary function runs as written, as {call}")
            return frame.call(callee, *map(frame.value, args), **kwargs)
        is_second_a_step = len(args) > 1 and type(args[1]) is Step
        if is_second_a_step and (len(call.recipes) < 2 or tensors[1] is not previews[1]):
            # It is a table, so its value is needed.
            return self.enter(frame, callee, args[0], frame.value(args[1]), *args[2:], **kwargs)

        results = []
        for index, recipe in enumerate(call.recipes):
            if not recipe.repeats_tables:
                cos, sin = recipe.tables(tensors)
            x = tensors[index]
            rotate = Rotation(recipe, cos, sin, x)
            if index > 1 or index >= len(args) or x is not previews[index]:
                results.append(rotate(x))
                continue
            dtype = torch.float32 if recipe.turn.widens_input else x.dtype
            site = self.second if index and self.second else self
            results.append(frame.add(Step(site, rotate, (args[index],), dtype, rotate)))
        return results[0] if call.container is None else call.container(map(frame.value, results))


def _hub_kernel(frame: Frame) -> Skip | None:
    """`kernels.kernelize` redirects a function by replacing the forward of a hidden module."""
    for function in frame.owner.__dict__.get("_kernel_funcs", {}).values():
        if "forward" in function.__dict__:
            return Skip("a Hub kernel has replaced it")
    return None
