"""Keeps a model's large matrices from the library that loads it, which gets all the rest.

Meanwhile each is a plain attribute on the meta device. The library then neither loads it nor
misses it, and code that initialises it does nothing.

PyTorch's private names: it takes parameters out of a module's `_parameters`, and puts them back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Set
from typing import Any, Callable, Protocol

import torch
from torch import Tensor, nn

from ..._probe.experts import KnownExperts, could_be_experts
from ...formats import FP8
from ...quantization.recipes import recipe_for
from .. import experts
from ..selection import is_conv1d
from . import schemes, sources, stored
from .files import Files
from .sources import Source


class Naming(Protocol):
    """How a library gets from a checkpoint's names to a model's."""

    def rename(self, key: str) -> str: ...

    def sources(self, keys: Iterable[str]) -> list[Source]:
        """It leaves out the keys that the model has no place for."""


class Withheld:
    """What is kept from the library.

    Attributes:
        sources: of the matrices that are quantised in the checkpoint, or that could be.
        keys: the tensors of the checkpoint that the library must not see.
        experts: the model's stacked experts that `routed_experts` can run, by name.
    """

    def __init__(
        self,
        model: nn.Module,
        files: Files,
        config: Any,
        naming: Naming,
        tied: Collection[str],
    ) -> None:
        self.model, self.files, self.schemes = model, files, schemes.read(config, files)
        self.stored = stored.find(files, self.schemes)
        self.experts = _known_experts(model)
        parts = {key for each in self.stored.values() for key in each.keys}
        names = [*self.stored, *(key for key in files.headers if key not in parts)]
        known = naming.sources(names)
        placed = {key for source in known for key in source.keys}
        homeless = [name for name in names if name not in placed]
        for_experts = sources.of_experts(homeless, self.experts, naming.rename)

        state = model.state_dict(keep_vars=True)
        wanted = _matrices(model, state, self.experts) - set(tied)
        self.sources = list(for_experts)
        for source in known:
            self._check(source, state, placed, is_quantized=bool(config or self.stored))
            if self.is_quantized(source) or not wanted.isdisjoint(source.targets):
                self.sources.append(source)
        self.keys = {key for key in homeless if stored.UNNEEDED.search(key)}
        for key in (key for source in self.sources for key in source.keys):
            self.keys.update(self.stored[key].keys if key in self.stored else [key])
        self._outlines = {name: state[name] for each in self.sources for name in each.targets}

    @property
    def targets(self) -> Set[str]:
        return self._outlines.keys()

    def is_quantized(self, source: Source) -> bool:
        return any(key in self.stored for key in source.keys)

    def hide(self, dtype_of: Callable[[str], torch.dtype | None]) -> None:
        """`dtype_of` gives the dtype in which the library would load one, unless it is its own."""
        for name, old in self._outlines.items():
            outline = old.detach().to("meta", dtype_of(name) or old.dtype)
            module, last = self._place(name)
            module._parameters[last] = None
            vars(module)[last] = nn.Parameter(outline, old.requires_grad)

    def put_back(self) -> None:
        for module, last in {self._place(name) for name in self._outlines}:
            module._parameters[last] = vars(module).pop(last)

    def _place(self, name: str) -> tuple[nn.Module, str]:
        path, _, last = name.rpartition(".")
        return self.model.get_submodule(path), last

    def _check(
        self, source: Source, state: dict[str, Tensor], placed: set[str], is_quantized: bool
    ) -> None:
        """A library would cast codes to weights, and would not miss a scale."""
        target = state[source.targets[0]]
        if not isinstance(target, nn.Parameter) or not target.is_floating_point():
            return
        for key in (key for key in source.keys if key not in self.stored):
            header, scale = self.files.headers[key], stored.scale_of(key, self.files)
            is_cast = header.dtype.startswith("F8") and not is_quantized  # Its values are weights.
            if target.dim() > 1 and header.dtype not in stored.FLOAT_DTYPES and not is_cast:
                raise ValueError(f"the checkpoint lacks {key}_scale, for codes in {header.dtype}")
            if scale and scale not in placed:
                raise ValueError(
                    f"{key} is {header}, yet there is a {scale}. The checkpoint is not compressed, "
                    "or its codes were cast"
                )
            if source.join is None and header.shape != target.shape:
                raise ValueError(
                    f"{key} is {header}, but the model needs the shape {list(target.shape)}"
                )


def refuse_missing(names: Iterable[str]) -> None:
    if names := sorted(names):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise ValueError(f"the checkpoint lacks {', '.join(names[:5])}{more}")


def _known_experts(model: nn.Module) -> dict[str, KnownExperts]:
    modules = ((name, each) for name, each in model.named_modules() if could_be_experts(each))
    found = {name: experts.examine(name, each, recipe_for(FP8())) for name, each in modules}
    return {name: known for name, known in found.items() if not isinstance(known, str)}


def _matrices(
    model: nn.Module, state: dict[str, Tensor], known: dict[str, KnownExperts]
) -> set[str]:
    """The names of all that `quantize_model` might choose, except those that have two names."""
    layers = (n for n, x in model.named_modules() if isinstance(x, nn.Linear) or is_conv1d(x))
    names = {f"{name}.weight" for name in layers}
    names |= {f"{name}.{own}" for name, each in known.items() for own in each.layout.names[:2]}
    owners = Counter(map(id, state.values()))
    return {name for name in names & state.keys() if owners[id(state[name])] == 1}
