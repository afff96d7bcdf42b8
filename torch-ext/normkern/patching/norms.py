"""The forward of a patched norm."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn

from .._dispatch.checks import PLAIN_TENSORS
from .._probe.isolation import Skip
from .._probe.norm_recipes import Norm
from .._probe.norms import norm_of
from .._probe.samples import is_addressable
from .._probe.standin import has_hooks
from . import slots


def describe(norm: Norm, module: nn.Module) -> str:
    """Raises `Skip` if none of the module's calls are likely to reach a kernel."""
    recipe = norm.recipe_on_cpu(torch.bfloat16)
    if not isinstance(recipe, Skip):
        return f"{norm.formula}, rounded {'stepwise' if recipe.options.stepwise else 'once'}"
    is_fp32 = {parameter.dtype for parameter in module.parameters()} == {torch.float32}
    if is_fp32 and not isinstance(norm.recipe_on_cpu(torch.float32), Skip):
        return f"{norm.formula}, in float32 only"
    raise Skip(*recipe.args)


def unknown_arguments(norm: Norm, module: nn.Module) -> list[str]:
    """Those that its forward may take besides the input and a gate."""
    _, _, *others = _signature(type(module).forward).parameters.values()
    named = (p.name for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [name for name in named if name != norm.formula.gate]


def absorbable(callee: Any) -> Norm | None:
    """The norm that `callee` is, if a call would run our forward and nothing else."""
    if isinstance(callee, nn.Module) and slots.runs(callee, forward) and not has_hooks(callee):
        norm = slots.recall(callee, norm_of)
        return norm if type(norm) is Norm else None
    return None


def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    try:
        norm = slots.recall(module, norm_of)
        if isinstance(norm, Skip):
            raise Skip(*norm.args)
        is_simple = len(args) == 1 and not kwargs
        x, gate = (args[0], None) if is_simple else _input_and_gate(norm, module, args, kwargs)
        if not (is_addressable(x) and (gate is None or type(gate) in PLAIN_TENSORS)):
            raise Skip("its input is not a plain tensor on the CPU or a GPU")
        recipe, weight, bias = norm.bind(module, x, None if gate is None else gate.dtype)
        if isinstance(recipe, Skip):
            raise Skip(*recipe.args)
        if not recipe.takes(x):
            raise Skip("the kernels would need a copy of its input, or do not take its width")
        return recipe.run(x, weight, bias, gate)
    except Skip as reason:
        slots.note(module, reason)
    except ValueError:
        slots.note(module, "the kernels do not take its tensors' shapes")
    return type(module).forward(module, *args, **kwargs)


_signature = functools.cache(inspect.signature)


def _input_and_gate(
    norm: Norm, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    signature = _signature(type(module).forward)
    try:
        _, (_, x), *others = signature.bind(module, *args, **kwargs).arguments.items()
    except (TypeError, ValueError):
        raise Skip("a call does not fit its signature") from None
    gate = None
    for name, value in others:
        if name == norm.formula.gate and value is not None:
            gate = value
        elif value is not signature.parameters[name].default:
            raise Skip(f"a call passes `{name}`")
    return x, gate
