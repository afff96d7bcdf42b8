"""Finds which gated activation a method computes of a packed input, as those of experts do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.activation import formulas, operators
from ..ops.activation.options import ACTIVATIONS, GATES, Gating
from .isolation import MaybeDtype, Skip, Unrelated, autocast_dtype, autocast_to, can_probe, isolated
from .samples import ENOUGH, Sampler, agreement, leading_sizes
from .sandbox import SlicingSandbox
from .standin import StandIn
from .verdicts import Verdicts

# Two of each, since a method is trusted at any width only if it has none built in.
_SHAPES = ((24, 176), (2, 6, 1024))


class _ClampingSandbox(SlicingSandbox):
    """Notes the bounds of each clamp, so that none can hide beyond the samples' range."""

    allowed = SlicingSandbox.allowed | {"clamp", "clip"}

    def __init__(self) -> None:
        super().__init__(row_rank=1)
        self.limits: set[float] = set()

    def check(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().check(name, args, kwargs)
        if name in ("clamp", "clip"):
            self.limits.update(abs(b) for b in (*args[1:], *kwargs.values()) if b is not None)


class KnownGate:
    def __init__(self, standin: StandIn, gating: Gating) -> None:
        self.standin, self._gating = standin, gating
        self.packed = gating.pack()
        self._agrees: dict[tuple[Any, ...], bool] = {}

    def agrees(self, x: Tensor) -> bool:
        """Whether the kernel gives the method's result, for this kind of input."""
        key = (x.device, autocast_dtype(x.device), x.dtype, x.dim())
        if key not in self._agrees and can_probe(x.device):
            self._agrees[key] = isolated(self._probe, *key) is True
        return self._agrees.get(key, False)

    def _probe(
        self, device: torch.device, autocast: MaybeDtype, dtype: torch.dtype, rank: int
    ) -> bool:
        row = _SHAPES[0][-1:]
        x = _sample((*leading_sizes(rank - 1, row), *row), self._gating.limit).to(device, dtype)
        with autocast_to(device, autocast):
            expected = self.standin.run_in_both_modes(_ClampingSandbox(), {}, x)
        actual = operators.act_and_mul(x, None, *self.packed)
        return expected.dtype == dtype and agreement(actual, expected) >= ENOUGH

    def __str__(self) -> str:
        return f"fused {describe(self._gating)}"


def describe(gating: Gating) -> str:
    activation, position, limit, alpha, up_offset = gating
    parts = [f"{activation}(gate) * up", f"gate {position}"]
    parts += [f"limit {limit:g}"] if limit is not None else []
    parts += [f"alpha {alpha:g}"] if alpha != 1 else []
    return ", ".join(parts + ([f"up + {up_offset:g}"] if up_offset else []))


def _recognise(standin: StandIn) -> KnownGate:
    sandbox = _ClampingSandbox()
    standin.run(sandbox, {}, _sample(_SHAPES[0], None))
    limit = float(max(sandbox.limits)) if sandbox.limits else None
    inputs = [_sample(shape, limit) for shape in _SHAPES]
    with torch.enable_grad():
        calls = [
            (x, standin.run(sandbox, {}, x.clone().requires_grad_(), training=training))
            for x, training in itertools.product(inputs, (False, True))
        ]
    if len(sandbox.limits) > 1 or limit == 0:
        raise Skip("its gate has limits that the kernels lack")
    for gating in candidates(standin, limit):
        if all(
            result.is_contiguous()
            and agreement(result, formulas.act_and_mul(*formulas.split(x, gating.gate), gating))
            == 1
            for x, result in calls
        ):
            return KnownGate(standin, gating)
    raise Unrelated("its gate is not one that the kernels have")


gate_of = Verdicts(_recognise)


def _sample(shape: Sequence[int], limit: float | None) -> Tensor:
    return Sampler().rows(shape[:-1], shape[-1:], (1.0, 0.1, 0.5, 1.0 if limit is None else limit))


def candidates(standin: StandIn, limit: float | None) -> Iterator[Gating]:
    literals = standin.dependencies.literals()
    numbers = [float(n) for n in (*standin.numbers(), *literals) if 0 < n < 4]
    offsets = dict.fromkeys([0.0, 1.0, *numbers])
    for position, activation, offset in itertools.product(GATES, ACTIVATIONS, offsets):
        for alpha in dict.fromkeys([1.0, *numbers]) if activation == "silu" else [1.0]:
            yield Gating(activation, position, limit, alpha, offset)
