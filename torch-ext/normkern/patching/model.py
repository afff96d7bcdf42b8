"""Walks a model, and patches each module that a probe or its own source vouches for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
from torch import nn

from .._options import CENTERED
from . import slots
from .activations import FUNCTIONS, of_function, recognise_activation
from .norms import Norm
from .report import Report, Skip, Unrelated
from .rewriting import Callee, NormChild, Refusal, rewrite
from .standin import Verdicts

Replacement = tuple[Callable[..., Any], str]

# Names only decide which of the modules left alone a reader would look for in the report.
_NORM_NAME = re.compile(r"norm(?!al)", re.IGNORECASE)


def patch(model: Any) -> Report:
    """Makes the norms, gated MLPs and AdaLayerNorms of `model` run the kernels, in place.

    `model` is a module, or a pipeline whose `components` include modules. Parameters and state
    dicts stay as they are, and a call that the kernels do not take runs the original forward.
    """
    return _Patcher(rms_only=False).patch(model)


def patch_rmsnorm(model: Any) -> Report:
    """`patch`, for the RMS norms alone."""
    return _Patcher(rms_only=True).patch(model)


def unpatch(model: Any) -> None:
    """Gives every module its original forward back."""
    for _, module in _named_modules(model):
        slots.remove(module)


def _named_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(model, nn.Module):
        yield from model.named_modules()
        return
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise ValueError(f"model must be a module or a pipeline, not {type(model).__name__}")
    for name, component in components.items():
        if isinstance(component, nn.Module):
            yield from component.named_modules(prefix=name)


def _is_innermost_norm_by_name(module: nn.Module) -> bool:
    if not _NORM_NAME.search(type(module).__name__):
        return False
    return not any(_NORM_NAME.search(type(m).__name__) for m in module.modules() if m is not module)


class _Patcher:
    def __init__(self, rms_only: bool) -> None:
        self._rms_only = rms_only
        self._norm = Verdicts(Norm)
        self._activation = Verdicts(recognise_activation)
        self._rewrites: dict[object, Replacement | Skip] = {}

    def patch(self, model: Any) -> Report:
        report = Report()
        for name, module in list(_named_modules(model)):
            try:
                forward, description = self._replacement(module)
                slots.install(module, forward, description)
                report.patched[name] = description
            except Skip as skip:
                if not isinstance(skip, Unrelated) or _is_innermost_norm_by_name(module):
                    report.skipped[name] = f"{type(module).__name__}: {skip}"
        return report

    def _replacement(self, module: nn.Module) -> Replacement:
        if isinstance(module, torch.jit.ScriptModule):
            raise Unrelated("it is TorchScript")
        if module._modules:
            if self._rms_only:
                raise Unrelated("it has child modules")
            return self._fused(module)
        norm = self._norm(module)
        if self._rms_only and norm.formula.flags & CENTERED:
            raise Skip("it is a LayerNorm, which patch_rmsnorm leaves alone")
        return norm.make_forward(), norm.describe(module)

    def _fused(self, module: nn.Module) -> Replacement:
        forward = type(module).forward
        names = getattr(getattr(forward, "__code__", None), "co_names", ())
        found = ((name, self._callee(module, name)) for name in names)
        callees = {name: callee for name, callee in found if callee is not None}
        if not callees and not any(known.name in names for known in FUNCTIONS):
            raise Unrelated("it has child modules, and nothing to fuse around them")
        children = [n for n in names if n in module._modules and not hasattr(type(module), n)]
        key = (forward, *callees.items(), *children)
        if key not in self._rewrites:
            try:
                self._rewrites[key] = rewrite(forward, callees, children)
            except Skip as skip:
                self._rewrites[key] = skip
        result = self._rewrites[key]
        if isinstance(result, Skip):
            raise type(result)(*result.args)
        return result

    def _callee(self, module: nn.Module, name: str) -> Callee | None:
        """What `module.<name>` computes, if it is something that a kernel could absorb."""
        child = module._modules.get(name)
        if child is None:
            return of_function(vars(module).get(name))
        if child._modules or isinstance(child, torch.jit.ScriptModule) or slots.is_replaced(child):
            return None
        try:
            return self._activation(child)
        except Unrelated:
            pass
        except Skip as skip:
            return Refusal(is_norm=False, reason=str(skip))
        try:
            norm = self._norm(child)
            norm.describe(child)
        except Skip:
            return None
        if norm.formula.weight or norm.formula.bias:
            return Refusal(is_norm=True, reason="it modulates a norm that has a weight of its own")
        return NormChild(norm, type(child))
