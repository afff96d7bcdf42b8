"""Turns what a probe has relied on into a function of cheap tests.

A guard may fail where its verdict still holds, since its caller then asks the probes. It must
never pass where the verdict does not hold.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, Callable

from torch import Tensor, is_grad_enabled, nn

from .._probe import checkpoints, hooks
from .._probe.dependencies import ABSENT, SCALARS, Dependencies, same
from .._probe.standin import StandIn, attribute
from .generated import Namespace, all_of

Guard = Callable[[Any], Any]


def of_module(
    standin: StandIn, finding: Any, parameters: Sequence[str | None] = (), calls: Any = ABSENT
) -> Guard:
    """For a module that `standin` stands for, it returns `finding` and those of its parameters.

    With `calls`, a call of the module must also run no hook, and that function as its own
    `forward`. None stands for its class's forward.
    """
    names = Namespace(["module"])
    tests = list(_stands_for(names, standin, "module"))
    if calls is not ABSENT:
        tests += _calls(names, "module", calls)
    found = [_local("module", name) if name else "None" for name in parameters]
    result = f"({names.name(finding, 'FINDING')}, {', '.join(found)})"
    return names.function("guard", ["module"], all_of(tests, result))


def of_dependencies(dependencies: Dependencies) -> Callable[[], bool]:
    names = Namespace()
    return names.function("is_unchanged", [], all_of(list(_unchanged(names, dependencies)), "True"))


def of_code(functions: Iterable[Any]) -> Callable[[], bool]:
    """Reloading a file in a notebook replaces these parts, and keeps the functions."""
    names = Namespace()
    tests = [
        f"{names.name(function, 'function')}.{part} is {names.name(getattr(function, part))}"
        for function in functions
        if type(function) is FunctionType
        for part in ("__code__", "__defaults__", "__kwdefaults__")
    ]
    return names.function("is_unchanged", [], all_of(tests, "True"))


def direct_linear(
    name: str, subclass: type[nn.Linear], otherwise: str
) -> Callable[[Any, Any], Any]:
    """`module(x)` without Python's layers, for a plain Linear or one of `subclass`.

    The saving pays for the guards.
    """
    names = Namespace(["module", "x"])
    tests = [f"type(x) is {names.name(Tensor)}", *_is_plain_linear(names)]
    product = f"{names.name(nn.functional, 'F')}.linear(x, weight, module_parameters['bias'])"
    of_subclass = all_of(list(_is_bare(names, subclass)), "module.forward(x)")
    lines = [*all_of(tests, product), *of_subclass, f"return {otherwise}"]
    return names.function(name, ["module", "x"], lines)


def of_linear_without_autograd() -> Callable[[Any, Any], Any]:
    """A site's check for a plain Linear. It finds the weight and the bias."""
    names = Namespace(["owner", "module"])
    tests = [
        f"not {names.name(is_grad_enabled)}()",
        f"{names.name(nn.functional, 'F')}.linear is {names.name(nn.functional.linear)}",
        *_is_plain_linear(names),
    ]
    lines = all_of(tests, "None, weight, module_parameters['bias']")
    return names.function("as_linear", ["owner", "module"], lines)


def of_bare(cls: type[nn.Module], result: str = "True") -> Callable[[Any, Any], Any]:
    """A site's check that the callee is of that class, and that a call runs only its forward.

    It then returns `result`, an expression in which the callee is `module`.
    """
    names = Namespace(["owner", "module"])
    lines = all_of(list(_is_bare(names, cls)), result)
    return names.function("is_bare", ["owner", "module"], lines)


def without_hooks(names: Namespace, module: str) -> Iterator[str]:
    """The tests that a call of the module in that variable runs nothing but its `forward`."""
    yield _state(module)
    yield from _calls(names, module, ABSENT)


def _is_bare(names: Namespace, cls: type[nn.Module]) -> Iterator[str]:
    yield f"type(module) is {names.name(cls)}"
    yield f"{names.name(cls)}.forward is {names.name(hooks.original_method(cls), 'forward')}"
    yield _state("module")
    yield from _calls(names, "module", None)


def _is_plain_linear(names: Namespace) -> Iterator[str]:
    yield from _is_bare(names, nn.Linear)
    yield "'weight' not in module_state and 'bias' not in module_state"
    yield f"type(weight := module_parameters.get('weight')) is {names.name(nn.Parameter)}"
    yield "'bias' in module_parameters"


def _stands_for(names: Namespace, standin: StandIn, module: str) -> Iterator[str]:
    yield f"type({module}) is {names.name(standin.cls)}"
    yield _state(module)
    for name, shape in standin.read_shapes.items():
        local = _local(module, name)
        yield f"isinstance({local} := {_attribute(names, module, name)}, {names.name(Tensor)})"
        yield f"{local}.shape == {shape}"
    for name, expected in standin.read_values.items():
        if expected is ABSENT:
            yield f"{names.name(attribute)}({module}, {name!r}) is {names.name(ABSENT, 'ABSENT')}"
        else:
            yield _is(names, _attribute(names, module, name), expected)
    yield from _unchanged(names, standin.dependencies)
    for name, of_child in standin.read_children.items():
        child = names.fresh("child")
        yield f"({child} := {_attribute(names, module, name)}) is not None"
        yield from _stands_for(names, of_child, child)
        yield from _calls(names, child, None)


def _local(module: str, name: str) -> str:
    """The variable that holds a tensor which the method reads."""
    return re.sub(r"\W", "_", f"{module}_own_{name}")


def _state(module: str) -> str:
    """It is always true, and names the module's dictionaries for the tests after it."""
    state = f"({module}_state := {module}.__dict__)"
    return f"({module}_parameters := {state}['_parameters']) is not None"


def _attribute(names: Namespace, module: str, name: str) -> str:
    state, parameters = f"{module}_state", f"{module}_parameters"
    return (
        f"({state}[{name!r}] if {name!r} in {state} else {parameters}[{name!r}]"
        f" if {name!r} in {parameters} else {names.name(attribute)}({module}, {name!r}))"
    )


def _is(names: Namespace, value: str, expected: Any) -> str:
    constant = names.name(expected, "EXPECTED")
    items = expected if type(expected) is tuple else [expected]
    if all(type(item) in SCALARS for item in items):
        return f"type(value := {value}) is {names.name(type(expected))} and value == {constant}"
    return f"((value := {value}) is {constant} or {names.name(same)}(value, {constant}))"


def _unchanged(names: Namespace, dependencies: Dependencies) -> Iterator[str]:
    for read, expected in dependencies.watched:
        yield _is(names, f"{names.name(read, 'read')}()", expected)


def _calls(names: Namespace, module: str, forward: Any) -> Iterator[str]:
    """What `hooks.has_hooks` asks, and which forward the instance has."""
    state, every_module = f"{module}_state", names.name(hooks.every_module, "every_module")
    own = (f"{state}[{name!r}]" for name in hooks.OWN_HOOKS)
    yield f"not ({' or '.join(own)} or {state}.get({hooks.COMPILED_CALL!r}))"
    yield f"not ({' or '.join(f'{every_module}.{name}' for name in hooks.GLOBAL_HOOKS)})"
    yield f"type({module}).__call__ is {names.name(hooks.PLAIN_CALL, 'PLAIN_CALL')}"
    yield f"id({module}) not in {names.name(checkpoints.obstacles, 'obstacles')}"
    if forward is None:
        yield f"'forward' not in {state}"
    elif forward is not ABSENT:
        yield f"getattr({state}.get('forward'), '__func__', None) is {names.name(forward)}"
