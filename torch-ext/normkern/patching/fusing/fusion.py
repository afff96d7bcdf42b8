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
    strides,
)
from ..rules.columns import is_column_major
from ..rules.rule import Layout, Results, Rule
from ..steps.norm_calls import Norm
from ..steps.quantized import Product
from ..steps.site import Facts, Site
from .layouts import Output, Sample, samples_of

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


class Way(NamedTuple):
    """How a rule gives the model's results in one kind of call."""

    stepwise: bool
    outputs: Sequence[Output] = ()  # The result and the kept value, for a call on columns.

    def run(self, rule: Rule, dtype: torch.dtype, tensors: Sequence[Tensor]) -> Results | None:
        if not self.outputs:
            return rule.kernel(self.stepwise, dtype)
        like = next(filter(is_column_major, tensors))
        out, kept, *_ = *(output.allocate(like) for output in self.outputs), None
        assert out is not None
        return None if rule.on_columns(self.stepwise, out, kept) is None else (out, kept)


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
    _ways: dict[tuple[Any, ...], Way | None] = field(default_factory=dict)

    @property
    def excuse(self) -> str:
        return f"{self.label} had shapes, layouts or roundings that its kernel does not take"

    def bind(self, tensors: Sequence[Tensor], roles: Sequence[Any]) -> Rule:
        rule = self.rule()
        names = [leaf.name for leaf in self.leaves] + [name for name, _ in self.roles]
        vars(rule).update(dict.fromkeys(rule.variables()), **dict(zip(names, [*tensors, *roles])))
        return rule

    def way(
        self, steps: Steps, tensors: list[Tensor], roles: list[Any], has_gradient: bool
    ) -> Way | None:
        """None if the rule cannot take this call."""
        if self.rule.is_exact:
            return Way(stepwise=False)
        if not self._has_rows(tensors, roles):
            return None
        samples = samples_of(tensors)
        if samples and has_gradient:
            return None
        roles = [Product() if type(role) is Product else role for role in roles]
        device = tensors[0].device
        autocast = autocast_dtype(device)
        dtypes = [*(step.dtype for step in steps), *(tensor.dtype for tensor in tensors)]
        recipes = [role.recipe if type(role) is Norm else role for role in roles]
        key = (device, autocast, samples, *dtypes, *recipes)
        if key not in self._ways:
            if not can_probe(device):
                return None
            # A cast between the two 16-bit dtypes could overflow where no sample does.
            is_mixed = {torch.float16, torch.bfloat16} <= set(dtypes)
            call = (steps, tensors, roles, samples, autocast)
            found = None if is_mixed else isolated(self._probe, *call)
            self._ways[key] = found if isinstance(found, Way) else None
        return self._ways[key]

    def _has_rows(self, tensors: list[Tensor], roles: list[Any]) -> bool:
        """Whether the rows have one shape, and every tensor a layout that samples can stand for."""
        if not all(map(is_addressable, tensors)):
            return False
        rows = [t for leaf, t in zip(self.leaves, tensors) if leaf.layout is Layout.ROWS]
        shapes = {tensor.shape for tensor in rows}
        if len(shapes) != 1 or len({tensor.shape[-1] for tensor in tensors}) != 1:
            return False
        if not all(map(is_row_major, tensors)) and not self._has_columns(tensors, *shapes):
            return False
        return all(type(role) is not Norm or role.recipe.norm.knows(*shapes) for role in roles)

    def _has_columns(self, tensors: list[Tensor], shape: torch.Size) -> bool:
        return self.rule.on_columns is not Rule.on_columns and all(
            (is_row_major(x) or (leaf.layout is Layout.ROWS and is_column_major(x)))
            and x.dim() <= len(shape)
            and all(size in (1, full) for size, full in zip(x.shape[::-1], shape[::-1]))
            for leaf, x in zip(self.leaves, tensors)
        )

    def _probe(
        self,
        steps: Steps,
        tensors: list[Tensor],
        roles: list[Any],
        samples: Sequence[Sample],
        autocast: MaybeDtype,
    ) -> Way | None:
        device, sampler = tensors[0].device, Sampler()
        norm = next((role.recipe.norm for role in roles if type(role) is Norm), None)
        rank, row = (2, (256,)) if norm is None else (norm.rank, norm.row)
        if samples and len(row) > 1:
            return None

        def draw(like: Tensor | None, shape: Any) -> Any:
            return None if like is None else sampler.normal(shape, like.dtype).to(device)

        def with_samples(role: Norm) -> Norm:
            shapes = role.recipe.norm.formula.parameters(role.recipe.norm.standin.shapes)
            return Norm(role.recipe, *map(draw, role[1:], shapes))

        layouts = samples or [Sample(leading_sizes(rank, row))] * len(tensors)
        tensors = [
            each.lay_out(draw(x, (*each.leading, *row))) for x, each in zip(tensors, layouts)
        ]
        roles = [with_samples(role) if type(role) is Norm else role for role in roles]
        # A norm adds in an order of its own, and an activation has an exponential of its own.
        enough = ENOUGH if any(type(role) in (Norm, Activation) for role in roles) else None
        with autocast_to(device, autocast):
            values = self._replay(steps, tensors, roles)
            expected = [values[index] for index in (0, self.kept) if index is not None]
            outputs = [Output.like(value) for value in expected] if samples else []
            ways = [Way(stepwise, outputs) for stepwise in (False, True)]
            scores = [self._score(way, tensors, roles, expected, enough) for way in ways]
        return ways[scores.index(max(scores))] if any(scores) else None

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
        self,
        way: Way,
        tensors: list[Tensor],
        roles: list[Any],
        expected: list[Tensor],
        enough: float | None,
    ) -> float:
        """0 for results that will not do. Without `enough`, every bit has to be the same."""
        try:
            results: Any = way.run(self.bind(tensors, roles), expected[0].dtype, tensors)
        except ValueError:
            return 0.0
        result, kept = results if type(results) is tuple else (results, None)
        if result is None or result.dtype != expected[0].dtype:
            return 0.0
        if way.outputs and any(strides(a) != strides(b) for a, b in zip(results, expected)):
            return 0.0
        if self.kept is not None and not _is_identical(kept, expected[1]):
            return 0.0
        if enough is None:
            return float(_is_identical(result, expected[0]))
        score = agreement(result, expected[0])
        return score if score >= enough else 0.0


def _is_identical(actual: Any, expected: Tensor) -> bool:
    return actual.dtype == expected.dtype and torch.equal(actual, expected)
