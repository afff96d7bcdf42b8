"""The call of SiLU or GELU, as a function, a module or a method."""

from __future__ import annotations

import ast
import inspect
import re
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from ..._plans import guards
from ..._probe.activations import Activation, activation_of
from ..._probe.isolation import Skip, Unrelated, autocast_dtype
from .checks import Vouched, guarded
from .site import Facts, Meaning, Node, Planning, Site, call_parts, is_unary, keyword_names, outline

# A name only decides whether a reader would look for an unknown activation in the report.
_NAME = re.compile(r"(^|_)act|elu|silu|swish|nonlinearity")


class ActivationCall(Site[Activation]):
    is_call = is_telling = True

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        is_leaf = isinstance(callee, nn.Module) and not (callee._modules or callee._parameters)
        if not (is_leaf or _could_take_one_tensor(callee)):
            return None
        activation = activation_of(callee)
        if not isinstance(activation, Skip):
            return Meaning(cls, activation.name)
        if (is_leaf and _NAME.search(name)) or not isinstance(activation, Unrelated):
            return Meaning(cls, "activation", str(activation))
        return None

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[Activation] | None:
        if not (isinstance(node, ast.Call) and callee and callee.kind is cls and is_unary(node)):
            return None
        if not keyword_names(node) <= {"approximate"}:
            return None
        site = cls(node, call_parts(node.func, node), operands=[1])
        site.label, site.refusal = callee.detail, callee.refusal
        site.check = guarded("as_activation", _vouch)
        return site

    def describe(self, node: Node, plan: Planning) -> Facts[Activation] | None:
        (activation,), x = node.found, outline(node.parts[1], plan)
        if keyword := node.parts[2:]:
            activation = activation.with_keyword(*keyword)
        if x and activation and activation.keeps_dtype(x.device, autocast_dtype(x.device), x.dtype):
            return Facts(node.operands, activation, x.dtype, activation)
        return None


def _could_take_one_tensor(callee: Any) -> bool:
    if type(callee) is not MethodType:
        return inspect.isroutine(callee)
    code = getattr(inspect.unwrap(callee.__func__), "__code__", None)
    return code is not None and code.co_argcount == 2


def _vouch(callee: Any) -> Vouched | Skip:
    activation = activation_of(callee)
    if isinstance(activation, Skip):
        return activation
    # A bound method would keep its module alive, so only its function is remembered.
    function = None if isinstance(callee, nn.Module) else getattr(callee, "__func__", callee)
    return Vouched((activation,), activation, partial(_guard, activation, function))


def _guard(activation: Activation, function: Any) -> guards.Guard:
    if activation.standin is None:
        return lambda callee: callee is function and (activation,)
    if function is None:
        return guards.of_module(activation.standin, activation, calls=None)
    of_owner = guards.of_module(activation.standin, activation)
    return lambda callee: (
        type(callee) is MethodType and callee.__func__ is function and of_owner(callee.__self__)
    )
