"""The forward of a mixture of experts whose weights are stacked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._dispatch.checks import FLOATS
from ..._plans import guards
from ..._probe.experts import KnownExperts, experts_of, in_order
from ..._probe.isolation import Skip, autocast_dtype, needs_gradient
from ..._probe.samples import is_addressable, is_row_major
from ..._probe.verdicts import Verdict
from .. import slots
from ..notes import notes
from .replacement import Replacement

_ROUNDING = "its experts round at steps where the kernels do not"


class _ExpertsForward(Replacement[KnownExperts]):
    verdicts = experts_of

    def parameters(self, finding: KnownExperts) -> Sequence[str | None]:
        return finding.layout.names

    def guard(self, verdict: Verdict) -> guards.Guard:
        """A config can name another implementation at any time, as `generate` makes it do."""
        of_module, standin = super().guard(verdict), verdict.finding.standin
        chosen_for, function = standin.chosen_for, standin.function

        def guard(module: nn.Module) -> Any:
            found = of_module(module)
            return found if found and chosen_for(module) is function else None

        guard.__doc__ = of_module.__doc__
        return guard

    def otherwise(self, module: nn.Module) -> slots.Method:
        """The forward that was rewritten around its gate, if it has one."""
        rewrite = notes(module).generated.get("forward")
        return (rewrite and rewrite.function) or super().otherwise(module)

    def launch(self, found: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        known, *tensors = found
        if (inputs := in_order(known.argument_names(), args, kwargs)) is None:
            raise Skip("a call does not pass tokens, their experts and their weights alone")
        x, index, routing_weights = inputs
        if not all(map(is_addressable, (*inputs, *(t for t in tensors if t is not None)))):
            raise Skip("its inputs or weights are not plain tensors on the CPU or a GPU")
        if needs_gradient(*inputs, *tensors):
            raise Skip("experts that need a gradient run as written")
        if x.dtype not in FLOATS or not is_row_major(x):
            raise Skip("the kernels do not take its input's dtype or layout")
        autocast = autocast_dtype(x.device)
        if {autocast or x.dtype, *(t.dtype for t in tensors if t is not None)} != {x.dtype}:
            raise Skip("its weights, or autocast, have another dtype than its input")
        if index.dim() != 2 or not 0 < index.shape[1] <= tensors[0].shape[0]:
            raise Skip("its index is not a row of different experts for each token")
        agrees = known.agrees(x.device, autocast, x.dtype, routing_weights.dtype, index.shape[1])
        if not agrees:
            raise Skip(_reason(known) if agrees is False else "a graph captured its first call")
        return known.run(inputs, *tensors)


FORWARD = _ExpertsForward("forward", key="experts")


def doubt(known: KnownExperts, module: nn.Module) -> str | None:
    """Why its calls are likely to run as written, as long as its dtype and its config stay."""
    dtype = getattr(module, known.layout.down).dtype
    if dtype not in FLOATS:
        return f"the kernels do not take weights in {dtype}"
    agrees = known.agrees(torch.device("cpu"), None, dtype, dtype, known.usual_slots)
    return None if agrees else _reason(known)


def _reason(known: KnownExperts) -> str:
    if known.standin.is_eager_by_choice():
        return f'{_ROUNDING}. Try set_experts_implementation("grouped_mm")'
    return _ROUNDING
