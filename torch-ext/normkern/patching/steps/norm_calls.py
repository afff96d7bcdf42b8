"""The call of a patched norm, over rows or over channels."""

from __future__ import annotations

import ast
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..._plans import guards
from ..._probe.hooks import has_hooks
from ..._probe.isolation import Skip
from ..._probe.norm_recipes import NormRecipe
from ..._probe.norms import norm_of
from ..._probe.samples import is_row_major
from ...formats import Format
from ...ops import layernorm, rmsnorm
from ...ops.norm.operators import NormOperators
from ...ops.norm.options import Packed
from ...quantized import Quantized
from .. import slots
from ..methods import channel_norms, norms
from ..methods.channel_norms import ChannelNorm
from ..methods.replacement import Replacement
from ..notes import NOTES
from .checks import Vouched, guarded
from .convolution import preview_image
from .site import Check, Facts, Meaning, Node, Planning, Role, Site, outline

_RUNS_BY_ITSELF = Skip("a norm has hooks or has changed, and so runs by itself")


class Codes(NamedTuple):
    """What the quantised layers that read a result ask for."""

    format: Format
    keeps_rows: bool  # Something else may read it too.


class Norm(NamedTuple):
    """A patched norm, with the parameters that it has in this call."""

    recipe: NormRecipe
    weight: Any
    bias: Any

    def __call__(self, x: Tensor) -> Tensor:
        return self.recipe.run_stock(x, self.weight, self.bias)

    @property
    def operators(self) -> NormOperators:
        return self.recipe.operators

    def parameters(self) -> tuple[Any, Any]:
        """The weight and bias as the operators take them."""
        return self.recipe.factor(self.weight), self.bias

    def pack(
        self, stepwise: bool, dtype: torch.dtype | None, offset: float | None = None
    ) -> Packed:
        return self.recipe.pack(stepwise, dtype, offset)

    def pack_alone(self) -> Packed:
        """For a kernel that rounds the norm's result as the module does, before it goes on."""
        return self.recipe.pack(self.recipe.options.stepwise, None)

    def produce(self, codes: Codes, packed: Packed, x: Tensor, *others: Any) -> Quantized | None:
        """`others` are the weight, the bias and the residual."""
        if self.operators.options(*packed).out_dtype is not x.dtype:
            return None  # A producer rounds to the dtype of its rows.
        producer = (layernorm if self.recipe.options.centered else rmsnorm).producer
        return producer.produce((x, *others, *packed, codes.keeps_rows), codes.format, None)


class _PatchedCall(Site[Role]):
    is_call = True
    forward: ClassVar[Replacement[Any]]

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[Role] | None:
        site = cls.of_unary_call(node, callee)
        if site and callee:
            site.check, site.is_costly = cls.new_check(), callee.detail
        return site

    @classmethod
    def new_check(cls) -> Check:
        return guarded("as_norm", partial(_vouch, cls.forward))

    def alone(self, node: Node, plan: Planning) -> Any:
        """The check has done what the module's own forward would do first."""
        x = plan.value(node.parts[1])
        with suppress(Skip), plan.recording.attempt():
            return self.forward.launch(node.found, [x], {})
        return super().alone(node, plan)


class NormCall(_PatchedCall[Norm]):
    is_telling = True
    forward = norms.FORWARD

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        if not isinstance(callee, nn.Module) or NOTES not in callee.__dict__:
            return None
        if any(child._parameters or child._modules for child in callee.children()):
            return None
        norm = norm_of(callee, while_running=False)
        return None if isinstance(norm, Skip) else Meaning(cls, not norms.is_one_op(norm))

    def describe(self, node: Node, plan: Planning) -> Facts[Norm] | None:
        (norm, weight, bias), x = node.found, outline(node.parts[1], plan)
        recipe = x and norm.recipe_for(x, weight, bias, None)
        if recipe is None or isinstance(recipe, Skip):
            return None
        role = Norm(recipe, weight, bias)
        return Facts(node.operands, role, recipe.dtype, role)

    def preview(self, facts: Facts[Norm], plan: Planning) -> Tensor | None:
        x, recipe = plan.value(facts.operands[0]), facts.role.recipe
        keeps_layout = recipe.options.keeps_layout or is_row_major(x)
        return x if x.dtype is facts.dtype and keeps_layout and recipe.takes(x) else None


class ChannelNormCall(_PatchedCall[ChannelNorm]):
    forward = channel_norms.FORWARD

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        if not (isinstance(callee, nn.Module) and slots.runs(callee, cls.forward.run)):
            return None
        norm = cls.forward.verdicts(callee, while_running=False)
        return Meaning(cls, not isinstance(norm, Skip) and not norm.formula.groups)

    @classmethod
    def new_check(cls) -> Check:
        check, context = super().new_check(), cls.forward.context

        def as_channel_norm(owner: nn.Module, callee: Any) -> Any:
            found = check(owner, callee)
            return found and found + context(callee)

        return as_channel_norm

    def describe(self, node: Node, plan: Planning) -> Facts[ChannelNorm] | None:
        try:
            role = channel_norms.prepare(node.found, preview_image(node.parts[1], plan))
        except Skip:
            return None
        return Facts(node.operands, role, role.recipe.dtype, role)


def is_absorbable(callee: Any, forward: Replacement[Any] = norms.FORWARD) -> bool:
    """Whether a call would run our forward and nothing else."""
    return not isinstance(_vouch(forward, callee), Skip)


def _vouch(forward: Replacement[Any], callee: Any) -> Vouched | Skip:
    method = slots.runs(callee, forward.run) if isinstance(callee, nn.Module) else None
    if method is None or has_hooks(callee):
        return _RUNS_BY_ITSELF
    finding = forward.verdicts(callee)
    if isinstance(finding, Skip):
        return _RUNS_BY_ITSELF
    guard = partial(guards.of_module, finding.standin, finding, forward.parameters(finding), method)
    return Vouched(forward.found_in(callee, finding), (finding, method), guard)
