"""One place where a rule's pattern was found, and the check that its kernel runs under."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._probe.activations import Activation
from ..._probe.isolation import MaybeDtype, autocast_dtype, autocast_to, can_probe, isolated
from ..._probe.samples import (
    ENOUGH,
    Sampler,
    agreement,
    is_addressable,
    is_row_major,
    leading_sizes,
)
from ..rules.rule import Layout, Rule
from ..steps.norm_calls import Norm
from ..steps.quantized import Product
from ..steps.site import Facts, Site

Steps = Sequence[Facts[Any]]


class Link(NamedTuple):
    """An operand of the step with that index, and the site from which it has to come."""

    parent: int
    position: int
    site: Site[Any]


class Leaf(NamedTuple):
    """An operand of the step with that index, and the rule's variable that takes it."""

    parent: int
    position: int
    name: str
    layout: Layout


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

    def bind(self, tensors: Sequence[Tensor], roles: Sequence[Any]) -> Rule:
        rule = self.rule()
        names = [leaf.name for leaf in self.leaves] + [name for name, _ in self.roles]
        vars(rule).update(dict.fromkeys(rule.variables()), **dict(zip(names, [*tensors, *roles])))
        return rule

    def rounding(self, steps: Steps, tensors: list[Tensor], roles: list[Any]) -> bool | None:
        """Whether the kernel has to round stepwise. None if it cannot take this call."""
        if self.rule.is_exact:
            return False
        if not self._has_rows(tensors, roles):
            return None
        roles = [Product() if type(role) is Product else role for role in roles]
        device = tensors[0].device
        autocast = autocast_dtype(device)
        dtypes = [*(step.dtype for step in steps), *(tensor.dtype for tensor in tensors)]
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
        if not all(is_addressable(tensor) and is_row_major(tensor) for tensor in tensors):
            return False
        rows = {t.shape for leaf, t in zip(self.leaves, tensors) if leaf.layout is Layout.ROWS}
        if len(rows) != 1 or len({tensor.shape[-1] for tensor in tensors}) != 1:
            return False
        return all(type(role) is not Norm or role.recipe.norm.knows(*rows) for role in roles)

    def _probe(
        self, steps: Steps, tensors: list[Tensor], roles: list[Any], autocast: MaybeDtype
    ) -> bool | None:
        device, sampler = tensors[0].device, Sampler()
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
                stepwise: self._score(self.bind(tensors, roles), stepwise, expected, enough)
                for stepwise in (False, True)
            }
        best = max(scores, key=scores.__getitem__)
        return best if scores[best] else None

    def _replay(self, steps: Steps, tensors: list[Tensor], roles: list[Any]) -> list[Tensor]:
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


def _is_identical(actual: Any, expected: Tensor) -> bool:
    return actual.dtype == expected.dtype and torch.equal(actual, expected)
