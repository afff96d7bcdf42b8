"""One place where a rule's pattern was found, and the guards and the check that it runs under."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch.checks import PLAIN_TENSORS
from ..._probe.isolation import (
    MaybeDtype,
    autocast_dtype,
    autocast_to,
    can_probe,
    isolated,
    needs_gradient,
)
from ..._probe.samples import ENOUGH, Sampler, agreement, is_row_major, leading_sizes
from ...quantized import Quantized
from ..rules.roles import Activation, Norm
from ..rules.rule import Codes, Rule
from .frame import Frame, Step

if TYPE_CHECKING:
    from .sites import Site


class Link(NamedTuple):
    """An operand of the step with that index, and the site from which it has to come."""

    parent: int
    position: int
    site: Site


class Leaf(NamedTuple):
    """An operand of the step with that index, and the rule's variable that takes it."""

    parent: int
    position: int
    name: str
    role: str


@dataclass(eq=False)
class Fusion:
    """Its steps are numbered from the last one, which is 0, and each link adds the next."""

    rule: type[Rule]
    label: str
    links: list[Link] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    roles: list[tuple[str, int]] = field(default_factory=list)  # The variables that are steps.
    kept: int | None = None  # The step whose value the model goes on using.
    # That value reaches code which might ask for its gradient, and would miss the fused share.
    kept_escapes: bool = False
    _roundings: dict[tuple[Any, ...], bool | None] = field(default_factory=dict)

    @property
    def excuse(self) -> str:
        return f"{self.label} had shapes, layouts or roundings that its kernel does not take"

    def steps_to(self, last: Step) -> list[Step] | None:
        """None if this call took another path, or has computed one of the steps already."""
        steps = [last]
        for parent, position, site in self.links:
            step = steps[parent].operands[position]
            if type(step) is not Step or step.site is not site or step.value is not None:
                return None
            steps.append(step)
        return steps

    def came_too_late(self, last: Step) -> bool:
        """Whether the steps were there, but something made them run before `last` came."""
        if not self.links:
            return False
        _, position, site = self.links[0]
        step = last.operands[position]
        return type(step) is Step and step.site is site and step.value is not None

    def run(
        self, frame: Frame, steps: list[Step], codes: Codes | None
    ) -> Tensor | Quantized | None:
        """The value of the last step or its codes, or None if the kernel cannot give it."""
        operands = [steps[parent].operands[position] for parent, position, _, _ in self.leaves]
        tensors = list(map(frame.value, operands))
        if self.kept is not None and steps[self.kept].value is not None:
            return None
        if self.kept_escapes and needs_gradient(*tensors):
            return None
        roles = [steps[index].role for _, index in self.roles]
        stepwise = False if self.rule.is_exact else self._rounding(steps, tensors, roles)
        if stepwise is None:
            return None
        rule, dtype = self._bind(tensors, roles), steps[0].dtype
        try:
            results: Any = None
            if codes is not None and not needs_gradient(*tensors, *_parameters(roles)):
                results = rule.producer(stepwise, dtype, codes)
            if results is None:
                results = rule.kernel(stepwise, dtype)
        except ValueError:
            return None
        if results is None:
            return None
        for step in steps:
            frame.waiting.pop(step, None)
        if type(results) is Quantized:
            results = results, results.residual
        if type(results) is not tuple:
            return results
        if self.kept is not None:
            steps[self.kept].finish(results[1])
        return results[0]

    def _bind(self, tensors: list[Tensor], roles: list[Any]) -> Rule:
        rule = self.rule()
        rule.__dict__ = dict(zip(self._variables, tensors + roles))
        return rule

    @cached_property
    def _variables(self) -> list[str]:
        return [leaf.name for leaf in self.leaves] + [name for name, _ in self.roles]

    def _rounding(self, steps: list[Step], tensors: list[Tensor], roles: list[Any]) -> bool | None:
        """Whether the kernel has to round stepwise. None if it cannot take this call."""
        if not self._has_rows(tensors, roles):
            return None
        device = steps[0].device
        autocast = autocast_dtype(device)
        dtypes = [value.dtype for value in (*steps, *tensors)]  # type: ignore[attr-defined]
        key = (device, autocast, *dtypes, *[r.recipe if type(r) is Norm else r for r in roles])
        if key not in self._roundings:
            if not can_probe(device):
                return None
            # A cast between the two 16-bit dtypes could overflow where no sample does.
            is_mixed = {torch.float16, torch.bfloat16} <= set(dtypes)
            found = None if is_mixed else isolated(self._probe, steps, tensors, roles, autocast)
            self._roundings[key] = found if isinstance(found, bool) else None
        return self._roundings[key]

    def _has_rows(self, tensors: list[Tensor], roles: list[Any]) -> bool:
        """Whether the model's steps would give a contiguous result in the shape of the rows."""
        rows, width = None, tensors[0].shape[-1]
        for leaf, tensor in zip(self.leaves, tensors):
            if type(tensor) not in PLAIN_TENSORS or not is_row_major(tensor):
                return False
            shape = tensor.shape
            if shape[-1] != width or (leaf.role == "rows" and shape != (rows := rows or shape)):
                return False
        return all(type(r) is not Norm or r.recipe.norm.knows(rows or ()) for r in roles)

    def _probe(
        self, steps: list[Step], tensors: list[Tensor], roles: list[Any], autocast: MaybeDtype
    ) -> bool | None:
        device, sampler = steps[0].device, Sampler()
        norm = next((role.recipe.norm for role in roles if type(role) is Norm), None)
        rank, row = (2, (256,)) if norm is None else (norm.rank, norm.row)

        def sample(like: Tensor | None, shape: Any) -> Any:
            return None if like is None else sampler.normal(shape, like.dtype).to(device)

        def with_samples(role: Norm) -> Norm:
            shapes = role.recipe.norm.formula.parameters(role.recipe.norm.standin.shapes)
            return Norm(role.recipe, *map(sample, role[1:], shapes))

        tensors = [sample(tensor, (*leading_sizes(rank, row), *row)) for tensor in tensors]
        roles = [with_samples(role) if type(role) is Norm else role for role in roles]
        # A norm adds in an order of its own, and an activation has an exponential of its own.
        enough = ENOUGH if any(type(role) in (Norm, Activation) for role in roles) else None
        with autocast_to(device, autocast):
            expected = self._replay(steps, tensors, roles)
            scores = {
                stepwise: self._score(self._bind(tensors, roles), stepwise, expected, enough)
                for stepwise in (False, True)
            }
        best = max(scores, key=scores.__getitem__)
        return best if scores[best] else None

    def _replay(self, steps: list[Step], tensors: list[Tensor], roles: list[Any]) -> list[Tensor]:
        """The value of each step, as the model's own code computes it."""
        functions = [step.function for step in steps]
        for (_, index), role in zip(self.roles, roles):
            functions[index] = role if callable(role) else functions[index]
        operands: list[list[Any]] = [list(step.operands) for step in steps]
        for leaf, tensor in zip(self.leaves, tensors):
            operands[leaf.parent][leaf.position] = tensor
        values: list[Any] = [None] * len(steps)
        for index in reversed(range(len(steps))):
            values[index] = functions[index](*operands[index])
            if index > 0:
                link = self.links[index - 1]
                operands[link.parent][link.position] = values[index]
        return values

    def _score(
        self, rule: Rule, stepwise: bool, expected: list[Tensor], enough: float | None
    ) -> float:
        """0 for results that will not do. Without `enough`, every bit has to be the same."""
        try:
            results: Any = rule.kernel(stepwise, expected[0].dtype)
        except ValueError:
            return 0.0
        result, kept = results if type(results) is tuple else (results, None)
        if result is None or result.dtype != expected[0].dtype:
            return 0.0
        if self.kept is not None and not _is_identical(kept, expected[self.kept]):
            return 0.0
        if enough is None:
            return float(_is_identical(result, expected[0]))
        score = agreement(result, expected[0])
        return score if score >= enough else 0.0


def _parameters(roles: list[Any]) -> list[Any]:
    return [parameter for role in roles if type(role) is Norm for parameter in role[1:]]


def _is_identical(actual: Any, expected: Tensor) -> bool:
    return actual.dtype == expected.dtype and torch.equal(actual, expected)
