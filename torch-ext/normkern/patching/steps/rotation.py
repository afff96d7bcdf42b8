"""The call of one of the model's rotary functions."""

from __future__ import annotations

import ast
import re
from types import MethodType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..._dispatch.recorded import Recorded
from ..._plans import guards
from ..._plans.recording import real
from ..._probe.isolation import Skip
from ..._probe.rotary_calls import RotaryRecipe, identity_of, rotary_call
from ..._probe.rotary_search import rotates
from ...ops.rope import fused
from ..notes import note, note_in_plan
from .norm_calls import Norm
from .site import (
    Facts,
    Meaning,
    Node,
    Planning,
    Site,
    call_parts,
    keyword_names,
    positional,
    preview,
)

# A function with such a name is probed in its real calls, even if no guess at its arguments works.
_NAME = re.compile(r"apply\w*(rot|rope)|(rope|rotary)_apply", re.IGNORECASE)
_AS_WRITTEN = "its rotary function runs as written, as {}"


class Rotate(NamedTuple):
    """One result of the call."""

    recipe: RotaryRecipe
    cos: Tensor
    sin: Tensor
    # What it rotates. If that is a norm's result, this is the same view of the norm's input.
    input: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.recipe.run(x, self.cos, self.sin)

    def can_follow(self, norm: Norm) -> bool:
        is_rms = not norm.recipe.options.centered and norm.bias is None
        return is_rms and not self.recipe.turn.widens_input

    def after(self, norm: Norm, x: Tensor, heads: int = 0, out: Tensor | None = None) -> Tensor:
        """`self(norm(x))`. Unless `heads` is 0, each row of `x` consists of that many."""
        weight, tables = norm.recipe.factor(norm.weight), (self.cos, self.sin)
        arguments = (x, weight, *norm.pack_alone(), heads, *tables, *self.recipe.packed)
        if x.shape[-1] <= fused.MAX_WIDTH:
            return fused.run(out, *arguments)
        if out is not None:
            raise ValueError("rows this wide take two launches, and gain nothing from `out`")
        return cast(Recorded, x).record(fused.run, None, *arguments)


class RotationCall(Site[Rotate]):
    """It stands for the call's first result, and `second` for the keys beside those queries."""

    is_call = is_unvouched = True

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        is_named_so, is_method = bool(_NAME.search(name)), type(callee) is MethodType
        if (is_named_so and not is_method) or rotates(callee):
            return Meaning(cls)
        return Meaning(cls, None, "its rotary function is a method") if is_named_so else None

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[Rotate] | None:
        if not (isinstance(node, ast.Call) and callee and callee.kind is cls):
            return None
        operands = range(1, 1 + len(positional(node.args)[:2]))
        site = cls(node, call_parts(node.func, node), operands)
        site.check, site.refusal, site.second = as_rotation, callee.refusal, cls(node, (), ())
        if None in keyword_names(node):
            site.refusal = "its rotary function is called with `**`"
        site.second.refusal, site.is_costly = site.refusal, True
        return site

    def describe(self, node: Node, plan: Planning) -> Facts[Rotate] | None:
        """A call with several results cannot wait, and is a step for each of them in `alone`."""
        container, results = node.detail = self._take_apart(node, plan)
        return results[0] if container is None and results else None

    def alone(self, node: Node, plan: Planning) -> Any:
        if facts := plan.facts(node):
            return facts.function(plan.value(facts.operands[0]))
        container, results = node.detail
        if not results:
            values = [plan.value(part) for part in node.parts]
            plan.settle()
            return plan.recording.call_model(self.as_written, *values, is_predictable=False)
        sites = [self, *[self.second or self] * (len(results) - 1)]
        steps = (plan.assume(Node(site, ()), f) for site, f in zip(sites, results))
        return container(map(plan.value, steps))

    def _take_apart(self, node: Node, plan: Planning) -> tuple[type | None, list[Facts[Rotate]]]:
        """The type that holds the results, and each of them. There are none if it is unknown."""
        args, kwargs = self.arguments(node.parts)
        previews = [preview(arg, plan) if type(arg) is Node else arg for arg in args]
        tensors: list[Any] = []
        call = rotary_call(real(node.parts[0]), previews, kwargs, tensors)
        if isinstance(call, Skip):
            note_in_plan(plan.recording, _AS_WRITTEN.format(call))
            return None, []
        is_second_a_step = len(args) > 1 and type(args[1]) is Node and not args[1].is_computed
        if is_second_a_step and (len(call.recipes) < 2 or tensors[1] is not previews[1]):
            plan.value(args[1])  # It is a table, so its value is needed.
            return self._take_apart(node, plan)

        plan.recording.require(guards.of_dependencies(call.dependencies))
        results = []
        for index, (recipe, x) in enumerate(zip(call.recipes, tensors)):
            if not recipe.repeats_tables:
                cos, sin = recipe.tables(tensors)
            rotate = Rotate(recipe, cos, sin, x)
            operand = args[index] if index < len(args) and x is previews[index] else x
            dtype = torch.float32 if recipe.turn.widens_input else x.dtype
            results.append(Facts([operand], rotate, dtype, rotate))
        return call.container, results


def as_rotation(owner: nn.Module, callee: Any) -> Any:
    try:
        # `kernels.kernelize` redirects a function by replacing the forward of a hidden module.
        for function in owner.__dict__.get("_kernel_funcs", {}).values():
            if "forward" in function.__dict__:
                raise Skip("a Hub kernel has replaced it")
        return (identity_of(callee),)
    except Skip as skip:
        note(owner, _AS_WRITTEN.format(skip))
        return None
