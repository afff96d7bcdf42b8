"""Tells the Hub layers how the class whose forward they replace rounds.

transformers gives one layer name to classes that round before the weight and after it.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import nn

from .._options import STEPWISE
from .formula import Formula
from .plans import constant_in_traces, find_plan
from .recognition import Recognised
from .standin import StandIn

_WIDTH, _EPS = 256, 1e-6
_known: WeakKeyDictionary[type, int] = WeakKeyDictionary()


@constant_in_traces
def rounding_of(cls: type[nn.Module], gated: bool) -> int:
    """The rounding flag for a class with `weight` and `variance_epsilon`. Llama's if in doubt."""
    if cls not in _known:
        # Set first, because the class may be a layer itself, whose forward asks again.
        _known[cls] = STEPWISE
        _known[cls] = _probe(cls, gated)
    return _known[cls]


def _probe(cls: type[nn.Module], gated: bool) -> int:
    module = object.__new__(cls)
    nn.Module.__init__(module)
    weight = torch.empty(_WIDTH, device="cpu")
    vars(module).update(weight=weight, variance_epsilon=_EPS, activation="silu")
    formula = Formula(0, weight="weight", gate="gate" if gated else None, eps=_EPS)
    dtype = torch.bfloat16
    call = (weight.device, None, dtype, dtype, None, dtype if gated else None)
    plan = find_plan(StandIn(module), Recognised(formula, (_WIDTH,), 2, None), call)
    return STEPWISE if plan is None else plan.flags & STEPWISE
