"""Finds which norm a module computes, if any, from its fp32 results."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ops.norm.options import NormOptions
from .formula import Formula
from .isolation import Skip, Unrelated
from .norm_recipes import KnownNorm
from .samples import Sampler, agreement
from .sandbox import Raised, Sandbox
from .standin import Shape, StandIn
from .verdicts import Verdicts

# Anything larger is a matrix, which would take long to fill with random numbers.
_MAX_ROW = 2**17
_MAX_TENSORS = 3
_ANY_WIDTHS = ((88,), (1031,))
# The leading sizes of one input of each rank, the commonest first.
_LEADING = ((2, 3), (2, 3, 2), (5,), (2, 1, 3, 2), (1, 2, 1, 3, 2), ())
# Row magnitudes at which eps counts for nothing, and for everything.
_HUGE, _TINY = 1e4, 1e-12


def could_be_norm(shapes: Collection[Shape]) -> bool:
    """By the shapes of a module's parameters."""
    return len(shapes) <= _MAX_TENSORS and all(math.prod(shape) <= _MAX_ROW for shape in shapes)


def _recognise(standin: StandIn) -> KnownNorm:
    """Raises `Skip` unless the module computes one of our formulas in every call that it takes."""
    if not could_be_norm(standin.shapes.values()):
        raise Unrelated("its parameters are not those of a norm")
    refusals = []
    for gate, row in itertools.product(_gate_choices(standin.cls), _rows(standin)):
        try:
            return _recognise_at(_Probe(standin, row, gate))
        except Unrelated as refusal:
            refusals.append(refusal)
    raise next((r for r in refusals if not isinstance(r, Raised)), refusals[0])


norm_of = Verdicts(_recognise)


class _Probe:
    """Calls of a stand-in with random parameters, at one row shape."""

    def __init__(self, standin: StandIn, row: Shape, gate: str | None) -> None:
        self.standin, self.row, self.gate = standin, row, gate
        self.sampler = Sampler()
        self.tensors = self.sampler.parameters(standin.shapes)

    def inputs(self, leading: Shape, *scales: float) -> list[Tensor]:
        x = self.sampler.rows(leading, self.row, scales)
        return [x] if self.gate is None else [x, self.sampler.normal(x.shape)]

    def run(self, tensors: dict[str, Tensor], inputs: list[Tensor], training: bool) -> Tensor:
        # With everything requiring a gradient, the sandbox sees any step that blocks one.
        tensors = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            result = self.standin.run(Sandbox(len(self.row)), tensors, *inputs, training=training)
        return result.detach()

    def results(self, *scales: float, training: bool) -> Iterator[tuple[list[Tensor], Tensor]]:
        """The inputs and result of a call at each rank that the module takes."""
        for leading in _LEADING:
            inputs = self.inputs(leading, *scales)
            try:
                yield inputs, self.run(self.tensors, inputs, training)
            except Raised:
                continue

    def confirmed_ranks(self, formula: Formula) -> frozenset[int]:
        """Of the inputs that it takes in both modes. There are none if any result is another."""
        scales = formula.row_magnitudes(torch.float32)
        modes = [list(self.results(*scales, training=mode)) for mode in (False, True)]
        if not all(self.matches(formula, *call) for call in itertools.chain(*modes)):
            return frozenset()
        return frozenset.intersection(*(frozenset(y.dim() for _, y in calls) for calls in modes))

    def matches(self, formula: Formula, inputs: list[Tensor], result: Tensor) -> bool:
        expected, _ = formula.evaluate(self.tensors, *inputs)
        return result.dtype == torch.float32 and agreement(result, expected) == 1.0


def _recognise_at(probe: _Probe) -> KnownNorm:
    first = next(probe.results(_HUGE, training=False), None)
    if first is None:
        raise Raised("it does not take rows of its width in the last dimension")
    inputs, result = first
    formula = next((f for f in _candidates(probe) if probe.matches(f, inputs, result)), None)
    if formula is None:
        raise Unrelated("it is not an RMS or layer norm over the whole last dimension")
    leading = tuple(inputs[0].shape[: -len(probe.row)])
    eps = _measure_eps(probe, formula, leading)
    formula = replace(formula, options=formula.options._replace(eps=eps))
    ranks = probe.confirmed_ranks(formula)
    if not ranks:
        raise Skip("it departs from the formula for small inputs, other ranks or in training")

    # Parameters fix the width. Without them it is free unless the forward has one built in.
    others = (_Probe(probe.standin, row, probe.gate) for row in _ANY_WIDTHS if row != probe.row)
    free = (
        formula.weight or formula.bias or all(o.confirmed_ranks(formula) >= ranks for o in others)
    )
    return KnownNorm(
        probe.standin, formula, probe.row, len(leading), ranks, None if free else probe.row[-1]
    )


def _gate_choices(cls: Any) -> list[str | None]:
    """What a call may pass besides the input: the second argument as a gate, or nothing."""
    try:
        signature = inspect.signature(cls.forward)
    except (TypeError, ValueError) as error:
        raise Unrelated("its forward is not written in Python") from error
    choices: list[str | None] = []
    parameters = list(signature.parameters.values())
    if len(parameters) > 2 and parameters[2].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
        choices += [parameters[2].name] if _binds(signature, "self", "input", "gate") else []
    choices += [None] if _binds(signature, "self", "input") else []
    if not choices:
        raise Unrelated("its forward takes more than an input and a gate")
    return choices


def _binds(signature: inspect.Signature, *arguments: Any) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


def _rows(standin: StandIn) -> list[Shape]:
    """The row shapes that the module might be made for."""
    if standin.shapes:
        return sorted(set(standin.shapes.values()), key=math.prod, reverse=True)
    sizes = {n for n in standin.numbers() if isinstance(n, int) and 4 < n <= _MAX_ROW}
    return [*((size,) for size in sorted(sizes, reverse=True)), _ANY_WIDTHS[0]]


def _candidates(probe: _Probe) -> Iterator[Formula]:
    names = [name for name, shape in probe.standin.shapes.items() if shape[-1] == probe.row[-1]]
    names = [name for name in names if probe.standin.shapes[name] in (probe.row, probe.row[-1:])]
    offsets = dict.fromkeys([0.0, 1.0, *(n for n in probe.standin.numbers() if 0.01 < abs(n) < 4)])
    both = (False, True)
    gates = [(False, False)] if probe.gate is None else list(itertools.product(both, both))
    for weight, bias in [*itertools.permutations([*names, None], 2), (None, None)]:
        for offset, centered, gate in itertools.product(offsets if weight else [0], both, gates):
            options = NormOptions(centered, 0.0, float(offset), False, *gate)
            yield Formula(options, weight, bias, probe.gate)


def _measure_eps(probe: _Probe, formula: Formula, leading: Shape) -> float:
    """Eps shrinks a tiny row's result by `sqrt(variance / (variance + eps))`."""
    tensors = {n: torch.zeros_like(t) if n == formula.bias else t for n, t in probe.tensors.items()}
    inputs = probe.inputs(leading, _TINY)
    without_eps, variance = formula.evaluate(tensors, *inputs)
    result = probe.run(tensors, inputs, training=False)
    growth = without_eps.double().square().sum(-1) / result.double().square().sum(-1) - 1
    if growth.median() < 1e-4:
        return 0.0
    eps = (growth * variance.squeeze(-1)).median().item()
    if not math.isfinite(eps):
        raise Skip("its eps could not be measured")
    # The measurement has six digits, and the module usually holds the rest.
    exact = [*probe.standin.numbers(), torch.finfo(torch.float32).eps]
    return float(next((n for n in exact if math.isclose(n, eps, rel_tol=1e-5)), f"{eps:.5g}"))
