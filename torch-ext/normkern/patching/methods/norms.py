"""The forward of a patched norm."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._probe.isolation import Skip
from ..._probe.norm_recipes import KnownNorm
from ..._probe.norms import norm_of
from ..._probe.samples import is_addressable
from .replacement import Replacement


class _NormForward(Replacement[KnownNorm]):
    verdicts = norm_of

    def parameters(self, finding: KnownNorm) -> Sequence[str | None]:
        return finding.formula.weight, finding.formula.bias

    def launch(self, found: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        norm, weight, bias = found
        x, gate = _input_and_gate(norm, args, kwargs)
        if not (is_addressable(x) and (gate is None or is_addressable(gate))):
            raise Skip("its input is not a plain tensor on the CPU or a GPU")
        recipe = norm.recipe_for(x, weight, bias, None if gate is None else gate.dtype)
        if isinstance(recipe, Skip):
            raise Skip(*recipe.args)
        if not recipe.takes(x):
            raise Skip("the kernels would need a copy of its input, or do not take its width")
        return recipe.run(x, weight, bias, gate)


FORWARD = _NormForward("forward")


def describe(norm: KnownNorm, module: nn.Module) -> str:
    """Raises `Skip` if none of the module's calls are likely to reach a kernel."""
    recipe = norm.recipe_on_cpu(torch.bfloat16)
    if not isinstance(recipe, Skip):
        return f"{norm.formula}, rounded {'stepwise' if recipe.options.stepwise else 'once'}"
    is_fp32 = {parameter.dtype for parameter in module.parameters()} == {torch.float32}
    if is_fp32 and not isinstance(norm.recipe_on_cpu(torch.float32), Skip):
        return f"{norm.formula}, in float32 only"
    raise Skip(*recipe.args)


def is_one_op(norm: KnownNorm) -> bool:
    """Whether the stock forward is a single one of PyTorch's ops."""
    recipe = norm.recipe_on_cpu(torch.bfloat16)
    recipe = norm.recipe_on_cpu(torch.float32) if isinstance(recipe, Skip) else recipe
    return not isinstance(recipe, Skip) and recipe.stock_ops == 1


def unknown_arguments(norm: KnownNorm) -> list[str]:
    """Those that its forward may take besides the input and a gate."""
    _, _, *others = _signature(norm).parameters.values()
    named = (p.name for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [name for name in named if name != norm.formula.gate]


def _signature(norm: KnownNorm) -> inspect.Signature:
    return inspect.signature(norm.standin.cls.forward)


def _input_and_gate(
    norm: KnownNorm, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    if len(args) == 1 and not kwargs:
        return args[0], None
    signature = _signature(norm)
    try:
        _, (_, x), *others = signature.bind("self", *args, **kwargs).arguments.items()
    except (TypeError, ValueError):
        raise Skip("a call does not fit its signature") from None
    gate = None
    for name, value in others:
        if name == norm.formula.gate and value is not None:
            gate = value
        elif value is not signature.parameters[name].default:
            raise Skip(f"a call passes `{name}`")
    return x, gate
