"""Tells the Hub layers how the class whose forward they replace rounds.

transformers gives one layer name to classes that round before the weight and after it.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..ops.norm.options import NormOptions
from .formula import Formula
from .isolation import Skip
from .norm_recipes import KnownNorm
from .standin import StandIn
from .tracers import constant_in_traces

_WIDTH, _EPS = 256, 1e-6
_known: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


@constant_in_traces
def rounds_stepwise(cls: type[nn.Module], gated: bool) -> bool:
    """For a class with `weight` and `variance_epsilon`. If in doubt it does, as Llama's."""
    if cls not in _known:
        # Set first, because the class may be a layer itself, whose forward asks again.
        _known[cls] = True
        _known[cls] = _probe(cls, gated)
    return _known[cls]


def _probe(cls: type[nn.Module], gated: bool) -> bool:
    module = object.__new__(cls)
    nn.Module.__init__(module)
    weight = torch.empty(_WIDTH, device="cpu")
    vars(module).update(weight=weight, variance_epsilon=_EPS, activation="silu")
    formula = Formula(NormOptions(eps=_EPS), weight="weight", gate="gate" if gated else None)
    recipe = KnownNorm(StandIn(module), formula, (_WIDTH,), 2, frozenset([3]), None).recipe_on_cpu(
        torch.bfloat16
    )
    return isinstance(recipe, Skip) or recipe.options.stepwise
