"""Finds which norm a module computes over the channels of `[N, C, *]`, if any."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..ops.groupnorm.options import CLAMPS
from .channel_recipes import ChannelFormula, ChannelSandbox, KnownChannelNorm, sample
from .isolation import Unrelated
from .norms import could_be_norm
from .samples import Sampler, agreement
from .sandbox import Raised
from .standin import StandIn
from .verdicts import Verdicts

_ANY_CHANNELS = 24
_HUGE = 1e4  # A magnitude at which eps counts for nothing.


def _recognise(standin: StandIn) -> KnownChannelNorm:
    """One call shows the formula. Each kind of call is checked when it first comes."""
    shapes = standin.shapes.values()
    if not could_be_norm(shapes) or any(math.prod(shape) != max(shape) for shape in shapes):
        raise Unrelated("its parameters are not those of a norm")
    sizes = {n for n in standin.numbers() if type(n) is int and 1 < n < 2**14}
    counts = {*map(max, shapes)} or {*sizes, _ANY_CHANNELS}
    for channels, rank in itertools.product(sorted(counts, reverse=True), (4, 5, 3)):
        with suppress(Raised):
            if formula := _ChannelProbe(standin, channels, rank).formula():
                return KnownChannelNorm(standin, formula)
    raise Unrelated("it is not a GroupNorm, or an RMS norm over the channels")


channel_norm_of = Verdicts(_recognise)


class _ChannelProbe:
    def __init__(self, standin: StandIn, channels: int, rank: int) -> None:
        self._standin, self._channels, self._rank = standin, channels, rank
        self._tensors = Sampler().parameters(standin.shapes)
        self._sandbox = ChannelSandbox(channels)

    def formula(self) -> ChannelFormula | None:
        x, result = self._run([_HUGE])
        bare = next((f for f in self._without_eps() if self._matches(f, x, result)), None)
        if bare is None:
            return None
        for eps, flags in itertools.product(self._numbers(), [0] if bare.groups else [0, CLAMPS]):
            formula = bare._replace(eps=eps, flags=flags)
            if 0 < eps < 1 and self._matches(formula, *self._run(formula.magnitudes(x.dtype))):
                return formula
        return None

    def _run(self, magnitudes: Sequence[float]) -> tuple[Tensor, Tensor]:
        x = sample(self._channels, self._rank, magnitudes)
        # With everything requiring a gradient, the sandbox sees any step that blocks one.
        tensors = {name: t.detach().requires_grad_() for name, t in self._tensors.items()}
        with torch.enable_grad():
            return x, self._standin.run_in_both_modes(self._sandbox, tensors, x.requires_grad_())

    def _matches(self, formula: ChannelFormula, x: Tensor, result: Tensor) -> bool:
        expected = formula.evaluate(x, *map(self._tensors.get, (formula.weight, formula.bias)))
        return agreement(result, expected) == 1.0

    def _numbers(self) -> list[Any]:
        """Those that the module holds, spells out or passes to PyTorch."""
        literals = getattr(getattr(self._standin.cls.forward, "__code__", 0), "co_consts", ())
        found = (*self._sandbox.arguments, *self._standin.numbers(), *literals)
        return [number for number in dict.fromkeys(found) if type(number) in (int, float)]

    def _without_eps(self) -> Iterator[ChannelFormula]:
        counts = [n for n in self._numbers() if type(n) is int and n and self._channels % n == 0]
        names = [name for name, t in self._tensors.items() if t.numel() == self._channels]
        for groups in (*(count for count in counts if count > 0), 0):
            for weight, bias in [*itertools.permutations([*names, ""], 2), ("", "")]:
                yield ChannelFormula(groups, 0.0, 0, weight, bias)
