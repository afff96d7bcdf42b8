"""Lists the modules of whatever a user passes as a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .._probe.tracers import uncompiled


def named_modules(model: Any) -> dict[str, nn.Module]:
    """A compiled module counts as the one inside it, under the name that that would have."""
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()
    waiting = list(reversed(_roots(model).items()))
    while waiting:
        name, module = waiting.pop()
        if id(module := uncompiled(module)) not in seen:
            seen.add(id(module))
            found[name] = module
            children = reversed(list(module.named_children()))
            waiting += [(f"{name}.{key}" if name else key, child) for key, child in children]
    return found


def skipped_names(modules: Iterable[str], skip: Iterable[str]) -> set[str]:
    """Of the modules that match one of the glob patterns, or are inside one that does."""
    names, matched = list(modules), set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {name for name in names if fnmatchcase(name, pattern)}
        if not matches:
            raise ValueError(f"skip has {pattern!r}, which matches no module's name")
        matched |= matches
    return {name for name in names if not matched.isdisjoint(lineage(name))} if matched else set()


def lineage(name: str) -> Iterator[str]:
    """The name itself, and then that of each module around it."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def _roots(model: Any) -> dict[str, nn.Module]:
    """A pipeline of diffusers lists its components. One of transformers has a `model`."""
    if isinstance(model, nn.Module):
        return {"": model}
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        if not isinstance(getattr(model, "model", None), nn.Module):
            raise ValueError(f"model must be a module or a pipeline, not {type(model).__name__}")
        components = {"model": model.model, **getattr(model, "__dict__", {})}
    return {name: each for name, each in components.items() if isinstance(each, nn.Module)}
