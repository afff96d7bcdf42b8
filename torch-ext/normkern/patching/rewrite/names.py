"""What the names in a forward stand for, when `patch` looks.

Sites check that again in every call, so a wrong answer here can only cost a fusion.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, Callable, NamedTuple

from torch import nn

from ..._probe.activations import activation_of
from ..._probe.dependencies import ABSENT, is_from_torch
from ..._probe.isolation import Skip, Unrelated
from ..._probe.norms import norm_of
from ..._probe.standin import attribute
from ...quantization.linear import QuantizedLinear
from .. import channel_norms, slots
from ..run.sites import JoinCall

# The position of one of the function's first arguments, and the attributes that lead on from it.
Path = tuple[Any, ...]

# Names choose what is worth a probe, and what a reader would look for in the report.
ROTARY_NAME = re.compile(r"apply\w*(rot|rope)|(rope|rotary)_apply", re.IGNORECASE)
_ACTIVATION_NAME = re.compile(r"(^|_)act|elu|silu|swish|nonlinearity")


class Meaning(NamedTuple):
    """`kind` is that of a site, or "number", "method", "function", "holds quantized" or "other"."""

    kind: str
    detail: Any = None
    refusal: str | None = None


OTHER = Meaning("other")


class Questions:
    """What a rewrite has asked about its roots. It suits any others that give the same answers."""

    def __init__(self, roots: tuple[Any, ...], of_processor: Callable[[Any, Any], Any]) -> None:
        self.roots: tuple[Any, ...] = roots
        self._of_processor = of_processor
        self._answers: dict[Path, Meaning] = {}

    def ask(self, path: Path) -> Meaning:
        if path not in self._answers:
            self._answers[path] = self._answer(self.roots, path)
        return self._answers[path]

    def suit(self, roots: tuple[Any, ...]) -> bool:
        return all(self._answer(roots, path) == known for path, known in self._answers.items())

    def has_norm(self) -> bool:
        return self.ask(()).detail

    def _answer(self, roots: tuple[Any, ...], path: Path) -> Meaning:
        if not path:
            return Meaning("other", any(map(_is_norm, roots[-1].modules())))
        value = roots[path[0]]
        for name in path[1:]:
            value = _attribute(value, name)
        if len(roots) == 1 and len(path) == 2 and is_processor(value):
            return Meaning("processor", self._of_processor(value, roots[0]))
        return _meaning(value, str(path[-1]))


class Names:
    """Of one function. `paths` says which of its parameters are known."""

    def __init__(self, function: FunctionType, paths: Mapping[str, Path], questions: Questions):
        self.function, self._paths, self.questions = function, paths, questions

    def path(self, node: ast.expr) -> Path | None:
        if isinstance(node, ast.Attribute):
            start = self.path(node.value)
            return start and (*start, node.attr)
        return self._paths.get(node.id) if isinstance(node, ast.Name) else None

    def meaning(self, node: ast.expr) -> Meaning:
        path = self.path(node)
        if path is not None:
            return self.questions.ask(path)
        return _meaning(self._global(node), getattr(node, "id", getattr(node, "attr", "")))

    def _global(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            holder = self._global(node.value)
            return _attribute(holder, node.attr) if isinstance(holder, ModuleType) else ABSENT
        if isinstance(node, ast.Name) and node.id not in self.function.__code__.co_varnames:
            return self.function.__globals__.get(node.id, ABSENT)
        return ABSENT


def is_processor(value: Any) -> bool:
    call = inspect.getattr_static(type(value), "__call__", None)
    return inspect.isfunction(call) and not is_from_torch(call)


def _attribute(holder: Any, name: str) -> Any:
    """Runs no property, and none of the holder's other code."""
    value = attribute(holder, name) if isinstance(holder, nn.Module) else ABSENT
    if value is not ABSENT:
        return value
    value = inspect.getattr_static(holder, name, ABSENT)
    if isinstance(value, staticmethod):
        return value.__func__
    is_method = inspect.isfunction(value) and name not in getattr(holder, "__dict__", ())
    return MethodType(value, holder) if is_method else value


def _is_norm(value: Any) -> bool:
    if not isinstance(value, nn.Module) or slots.NOTES not in value.__dict__:
        return False
    is_leaf = not any(child._parameters or child._modules for child in value.children())
    return is_leaf and not isinstance(norm_of(value, while_running=False), Skip)


def _meaning(value: Any, name: str) -> Meaning:
    if type(value) in (int, float, bool):
        return Meaning("number")
    if type(value) is nn.Linear:
        return Meaning("linear")
    if type(value) is QuantizedLinear:
        return Meaning("quantized", value.input_format)
    if isinstance(value, nn.Module):
        inside = (each for each in value.modules() if type(each) is QuantizedLinear)
        if layer := next(inside, None):
            return Meaning("holds quantized", layer.input_format)
    if _is_norm(value):
        return Meaning("norm")
    if isinstance(value, nn.Module) and slots.runs(value, channel_norms.forward):
        return Meaning("channelnorm")
    if ROTARY_NAME.search(name):
        is_method = isinstance(value, MethodType)
        return Meaning("rotation", None, "its rotary function is a method" if is_method else None)
    if any(value is callee for callee in JoinCall.CALLEES):
        return Meaning("join")
    is_named_so = bool(_ACTIVATION_NAME.search(name))
    is_bare_leaf = isinstance(value, nn.Module) and not (value._modules or value._parameters)
    is_function = inspect.isroutine(value) and (is_named_so or type(value) is not MethodType)
    if is_bare_leaf or is_function:
        activation = activation_of(value)
        if not isinstance(activation, Skip):
            return Meaning("activation", activation.name)
        if (is_bare_leaf and is_named_so) or not isinstance(activation, Unrelated):
            return Meaning("activation", "activation", str(activation))
    function = value.__func__ if type(value) is MethodType else value
    if inspect.isfunction(function) and not is_from_torch(function):
        return Meaning("function" if function is value else "method", function)
    return OTHER
