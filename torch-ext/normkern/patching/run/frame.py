"""The steps that one call of a rewritten forward has put off."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, TypeVar

import torch
from torch import Tensor, nn

from ...formats import Format
from ...quantization.sharing import Offers
from ...quantized import Quantized
from .. import slots
from ..rules.rule import Codes
from .effects import is_harmless, is_private

if TYPE_CHECKING:
    from .sites import Site

Value = TypeVar("Value")


class Step:
    """`function(*operands)`, which has no effects. The operands are tensors or earlier steps."""

    __slots__ = ("device", "dtype", "function", "operands", "role", "site", "value")

    def __init__(
        self,
        site: Site,
        function: Any,
        operands: tuple[Any, ...],
        dtype: torch.dtype,
        role: Any = None,
    ) -> None:
        self.site, self.function, self.operands = site, function, operands
        self.dtype, self.device = dtype, operands[0].device
        self.role = role  # What a rule's variable holds, if one stands for this step.
        self.value: Tensor | None = None

    def finish(self, value: Tensor) -> None:
        # A variable may hold the step for long, and should keep no more alive than its value.
        self.value, self.operands, self.function, self.role = value, (), Step, None


class Frame:
    __slots__ = ("offers", "owner", "waiting")

    def __init__(self, owner: nn.Module) -> None:
        self.owner = owner
        self.waiting: dict[Step, None] = {}  # In the order in which they came.
        self.offers: Offers | None = None

    def add(self, step: Step) -> Any:
        """The step, or its value if nothing could absorb it."""
        if step.site.is_deferred:
            self.waiting[step] = None
            return step
        return self._compute(step)

    def value(self, x: Any) -> Any:
        if type(x) is not Step:
            return x
        if x.value is None:
            self.waiting.pop(x, None)
            x.finish(self._compute(x))
        return x.value

    def call(self, callee: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
        """Any call that is not a site. It might write to what the waiting steps will read."""
        if self.waiting and not is_harmless(callee, kwargs):
            for step in reversed(list(self.waiting)):
                can_wait = step.site.kind == "activation" and is_private(step.operands)
                if step in self.waiting and not can_wait:
                    self.value(step)
        return callee(*args, **kwargs)

    def settle(self, passed_on: Any = None) -> Any:
        """Computes every step. The latest goes first, so that it can absorb the others."""
        while self.waiting:
            self.value(self.waiting.popitem()[0])
        return passed_on

    def codes(self, step: Step, format: Format) -> Tensor | Quantized:
        """For a quantised layer that is the step's only reader. It may get rows all the same."""
        self.waiting.pop(step, None)
        return self._fuse(step, Codes(format, keeps_rows=False))

    def _compute(self, step: Step) -> Any:
        format = step.site.readers_format
        if format is None:
            return self._fuse(step, None)
        result = self._fuse(step, Codes(format, keeps_rows=True))
        rows, codes = (result.normed, result) if type(result) is Quantized else (result, None)
        # A cast may give back a tensor that other code has too.
        if type(rows) is Tensor and (codes is not None or step.site.kind != "cast"):
            # Its version tells whether the codes are still those of the rows.
            rows = _with_version(rows) if rows.is_inference() else rows
            self.offers = self.offers or Offers()
            self.offers.add(rows, codes and replace(codes, normed=None, residual=None))
        return rows

    def _fuse(self, step: Step, codes: Codes | None) -> Any:
        declined = None
        for fusion in step.site.fusions:
            steps = fusion.steps_to(step)
            if steps is not None:
                result = fusion.run(self, steps, codes)
                if result is not None:
                    return result
                declined = declined or fusion
        if declined is not None:
            slots.note(self.owner, declined.excuse)
        elif late := next((f for f in step.site.fusions if f.came_too_late(step)), None):
            slots.note(self.owner, f"{late.label} has something in between that may need its steps")
        return step.function(*map(self.value, step.operands))


def _with_version(rows: Tensor) -> Tensor:
    """The same memory, in a tensor that counts writes, as those of inference mode do not."""
    with torch.inference_mode(False):
        counting = torch.empty(0, dtype=rows.dtype, device=rows.device)
        return counting.set_(
            rows.untyped_storage(), rows.storage_offset(), rows.shape, rows.stride()
        )
