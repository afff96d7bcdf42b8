"""What the names in a forward stand for, when `patch` looks.

Guards check that again in every call, so a wrong answer here can only cost a fusion.
"""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Container, Mapping
from contextlib import nullcontext
from enum import Enum, auto
from types import CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, Callable

from torch import nn

from ..._probe.dependencies import ABSENT, is_from_torch
from ..._probe.standin import attribute
from ...quantization.linear import QuantizedLinear
from ..fusing.effects import READING_MODULES, is_harmless
from ..steps import KINDS, NormCall, RotationCall
from ..steps.site import Meaning

# The position of one of the function's first arguments, and the attributes that lead on from it.
Path = tuple[Any, ...]


class Other(Enum):
    """The kinds of `Meaning` that are no step."""

    NUMBER = auto()
    HARMLESS = auto()  # A call of it would change nothing.
    HOLDS_QUANTIZED = auto()
    METHOD = auto()
    FUNCTION = auto()
    PROCESSOR = auto()
    UNKNOWN = auto()  # Only a call will show what it is.
    ANYTHING = auto()


class Questions:
    """What a rewrite has asked about its roots. It suits any others that give the same answers."""

    def __init__(
        self,
        roots: tuple[Any, ...],
        of_processor: Callable[[Any, Any], Any],
        skipped: Container[nn.Module],
    ) -> None:
        self.roots: tuple[Any, ...] = roots
        self._of_processor = of_processor
        self._skipped = skipped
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
            return Meaning(
                Other.ANYTHING, any(NormCall.meaning(m, "") for m in roots[-1].modules())
            )
        value = roots[path[0]]
        for name in path[1:]:
            value = _attribute(value, name)
        if len(roots) == 1 and len(path) == 2 and is_processor(value):
            return Meaning(Other.PROCESSOR, self._of_processor(value, roots[0]))
        if isinstance(value, nn.Module) and value in self._skipped:
            return Meaning(Other.ANYTHING)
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

    def paths_from_owner(self) -> dict[str, Path]:
        """The attributes that lead from the patched module to each parameter that lies in it."""
        owner = len(self.questions.roots) - 1
        return {name: path[1:] for name, path in self._paths.items() if path[0] == owner}

    def meaning(self, node: ast.expr) -> Meaning:
        path = self.path(node)
        if path is not None:
            return self.questions.ask(path)
        name = getattr(node, "id", getattr(node, "attr", ""))
        inner = self._inner_function(name) if isinstance(node, ast.Name) else None
        if inner is not None:  # Each call makes it anew, so only a rotary function is followed.
            return RotationCall.meaning(inner, name) or Meaning(Other.ANYTHING)
        return _meaning(self._global(node), name)

    def may_suppress_errors(self, node: ast.With) -> bool:
        """PyTorch's own context managers, such as `autocast`, do not."""
        makers = (self._global(getattr(item.context_expr, "func", node)) for item in node.items)
        return not all(maker is nullcontext or is_from_torch(maker) for maker in makers)

    def _inner_function(self, name: str) -> FunctionType | None:
        """One that the function defines, unless that reads its other variables."""
        codes = (c for c in self.function.__code__.co_consts if isinstance(c, CodeType))
        code = next((c for c in codes if c.co_name == name and not c.co_freevars), None)
        return code and FunctionType(code, self.function.__globals__)

    def _global(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            holder = self._global(node.value)
            return _attribute(holder, node.attr) if isinstance(holder, ModuleType) else ABSENT
        if not isinstance(node, ast.Name):
            return ABSENT
        code, namespace = self.function.__code__, self.function.__globals__
        if node.id in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return ABSENT
        return namespace.get(node.id, vars(builtins).get(node.id, ABSENT))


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


def _meaning(value: Any, name: str) -> Meaning:
    if type(value) in (int, float, bool):
        return Meaning(Other.NUMBER)
    if isinstance(value, nn.Module) and type(value) is not QuantizedLinear:
        inside = (each for each in value.modules() if type(each) is QuantizedLinear)
        if layer := next((each for each in inside if not each.weight_only), None):
            return Meaning(Other.HOLDS_QUANTIZED, layer.input_format)
    if meaning := next(filter(None, (kind.meaning(value, name) for kind in KINDS)), None):
        return meaning
    if value is ABSENT or type(value) is MethodDescriptorType:
        return Meaning(Other.UNKNOWN)
    if type(value) in READING_MODULES or is_harmless(value):
        return Meaning(Other.HARMLESS)
    function = value.__func__ if type(value) is MethodType else value
    if inspect.isfunction(function) and not is_from_torch(function):
        return Meaning(Other.FUNCTION if function is value else Other.METHOD, function)
    return Meaning(Other.ANYTHING)
