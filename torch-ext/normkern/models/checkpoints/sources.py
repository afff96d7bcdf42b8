"""Which of a checkpoint's tensors make each weight of a model, and how they are put together.

A library's steps for 16-bit weights split, join and reorder whole rows. Once every row has its
own scales, the same steps put codes and scales together too.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ..._probe.experts import KnownExperts
from ...quantized import Quantized
from ..selection import is_conv1d
from .files import Files
from .stored import Stored

Join = Callable[[list[Tensor]], dict[str, Tensor]]

_OF_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_OF_OUR_STACK = re.compile(r"(.*)\.(gate_up|down)")


class Source(NamedTuple):
    """Some tensors of a checkpoint, and the tensors of the model that they become.

    Attributes:
        keys: the checkpoint's names, as they would be in 16 bits.
        targets: the model's names.
        join: makes the targets from the tensors of `keys`. None if the one key is the one target.
        transposes: whether `join` transposes, and so cannot be used on codes.
        gives_matrices: whether `join` gives `[E, N, K]`, though the model may hold the transposes.
    """

    keys: list[str]
    targets: list[str]
    join: Join | None = None
    transposes: bool = False
    gives_matrices: bool = False


class Reader(NamedTuple):
    """`model` has meta tensors in place of the targets. `experts` has its stacked experts."""

    model: nn.Module
    experts: Mapping[str, KnownExperts]
    files: Files
    stored: Mapping[str, Stored]
    device: torch.device

    def read(self, source: Source) -> dict[str, Any]:
        """A tensor is as the model holds it. A `Quantized` always has its outputs in rows."""
        first = source.targets[0]
        outline, stored = self._outline(first), self.stored.get(source.keys[0])
        is_stacked = source.join is not None and outline.dim() == 3
        if is_stacked and (absent := _absent_experts(source.keys, len(outline))):
            raise ValueError(f"the checkpoint lacks {absent[0]}")
        found: dict[str, Any]
        if stored and stored.is_fp8_stack and (source.join is None or source.transposes):
            is_as_held = self.files.headers[stored.codes].shape == outline.shape
            transpose = self.is_transposed(first) == is_as_held
            found = {first: stored.read(self.device, owner_of(first), transpose)}
        elif (places := self._places_in_stack(source)) is not None:
            found = {first: self._stacked(source, places)}
        else:
            found = self._joined(source, [self._read_one(key, first) for key in source.keys])
        for name, value in found.items():
            self._check_shape(source, name, value)
        return found

    def decoded(self, name: str, weight: Quantized) -> Tensor:
        values = _decode(weight, self._outline(name).dtype)
        return values.mT.contiguous() if self.is_transposed(name) else values

    def is_transposed(self, name: str) -> bool:
        module = self.model.get_submodule(owner_of(name))
        if known := self.experts.get(owner_of(name)):
            return known.layout.is_transposed
        return is_conv1d(module) or getattr(module, "is_transposed", False)

    def _outline(self, name: str) -> Tensor:
        return self.model.get_parameter(name)

    def _read_one(self, key: str, target: str) -> Tensor | Quantized:
        if key in self.stored:
            return self.stored[key].read(self.device, owner_of(target))
        return self.files.read(key, self.device).to(self._outline(target).dtype)

    def _places_in_stack(self, source: Source) -> Tensor | None:
        """If it stacks 16-bit experts: for each row of each of them, its place in the stack.

        `join` would hold them twice, so it gets only the numbers of their rows.
        """
        outline, count = self._outline(source.targets[0]), len(source.keys)
        if source.join is None or source.transposes or len(source.targets) > 1:
            return None
        if outline.dim() != 3 or count % len(outline) or self.stored.keys() & set(source.keys):
            return None
        rows = outline.shape[1] // (count // len(outline))
        if {self.files.headers[key].shape for key in source.keys} != {(rows, outline.shape[2])}:
            return None
        (order,) = source.join(list(torch.arange(count * rows).view(count, rows, 1))).values()
        if order.shape != (*outline.shape[:-1], 1) or self.is_transposed(source.targets[0]):
            return None
        return order.flatten().argsort().view(count, rows).to(self.device)

    def _stacked(self, source: Source, places: Tensor) -> Tensor:
        stack = torch.empty_like(self._outline(source.targets[0]), device=self.device)
        for key, rows in zip(source.keys, places):
            stack.flatten(0, 1)[rows] = self.files.read(key, self.device).to(stack.dtype)
        return stack

    def _joined(self, source: Source, parts: list[Any]) -> dict[str, Any]:
        if source.join is None:
            return {source.targets[0]: parts[0]}
        formats = {getattr(part, "format", None) for part in parts}
        try:
            if len(formats) == 1 and None not in formats and not source.transposes:
                return _join_rows(source.join, parts)
            dtype = self._outline(source.targets[0]).dtype
            parts[:] = [_decode(x, dtype) if isinstance(x, Quantized) else x for x in parts]
            found = source.join(parts)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise self._misfit(source, source.targets[0], str(error)) from error
        if source.gives_matrices and self.is_transposed(source.targets[0]):
            return {name: stack.mT.contiguous() for name, stack in found.items()}
        return found

    def _check_shape(self, source: Source, name: str, value: Tensor | Quantized) -> None:
        outline = self._outline(name)
        if isinstance(value, Quantized):
            outline = outline.mT if self.is_transposed(name) else outline
        if shape_of(value) != outline.shape:
            shapes = f"its shape would be {list(shape_of(value))}, not {list(outline.shape)}"
            raise self._misfit(source, name, shapes)

    def _misfit(self, source: Source, name: str, reason: str) -> ValueError:
        shapes = defaultdict(list)
        for key in source.keys:
            codes = self.stored[key].codes if key in self.stored else key
            shapes[self.files.headers[codes]].append(codes)
        header, keys = min(shapes.items(), key=lambda item: len(item[1]))  # The odd one out.
        return ValueError(f"{keys[0]} is {header}, which does not fit the model's {name}: {reason}")


def shape_of(weight: Tensor | Quantized) -> tuple[int, ...]:
    if isinstance(weight, Tensor):
        return weight.shape
    *rows, width = weight.data.shape
    return (*rows, width * 2 if weight.data.dtype == torch.uint8 else width)


def of_experts(
    keys: Iterable[str], experts: Mapping[str, KnownExperts], rename: Callable[[str], str]
) -> list[Source]:
    """For keys that a library has no steps for: three Linear layers an expert, or our stacks."""
    sources, found = [], defaultdict(list)

    def module_at(prefix: str) -> str | None:
        renamed = prefix if prefix in experts else owner_of(rename(f"{prefix}.down_proj"))
        return renamed if renamed in experts else None

    for key in keys:
        if (match := _OF_OUR_STACK.fullmatch(key)) and (name := module_at(match[1])):
            sources.append(Source([key], [f"{name}.{getattr(experts[name].layout, match[2])}"]))
        elif (match := _OF_ONE_EXPERT.fullmatch(key)) and (name := module_at(match[1])):
            field = ("down" if match[3] == "down" else "gate_up") + "_bias" * (match[4] == "bias")
            if own := getattr(experts[name].layout, field):
                found[name, own, field].append((int(match[2]), match[3], key))
    for (name, own, field), parts in found.items():
        gate = None if field.startswith("down") else experts[name].gating.gate
        join = partial(_stack, f"{name}.{own}", gate)
        ordered = [key for *_, key in sorted(parts)]
        sources.append(Source(ordered, [f"{name}.{own}"], join, False, "bias" not in field))
    return sources


def _stack(target: str, gate: str | None, parts: list[Tensor]) -> dict[str, Tensor]:
    """With a `gate`, which says where that lies, `parts` has each expert's gate and then its up."""
    stack = torch.stack(parts)
    if gate is not None:
        pairs = stack.unflatten(0, (-1, 2))
        pairs = pairs.flip(1) if gate == "second" else pairs
        stack = (pairs.transpose(1, 2) if gate == "even" else pairs).flatten(1, 2)
    return {target: stack}


def _join_rows(join: Join, parts: list[Quantized]) -> dict[str, Quantized]:
    fields: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for field in ("data", "scale", "block_scale"):
        tensors = [getattr(part, field) for part in parts]
        if tensors[0] is not None:
            dtype = tensors[0].dtype
            plain = torch.uint8 if dtype.itemsize == 1 else dtype  # Few ops take float8.
            for name, joined in join([tensor.view(plain) for tensor in tensors]).items():
                fields[name][field] = joined.view(dtype)
    return {name: Quantized(parts[0].format, **each) for name, each in fields.items()}


def _decode(weight: Quantized, dtype: torch.dtype) -> Tensor:
    if weight.data.dim() == 2:
        return weight.dequantize(dtype)
    values = weight.data.new_empty(shape_of(weight), dtype=dtype)
    for index, matrix in enumerate(values):  # A whole stack in fp32 would be too large.
        fields = (weight.data, weight.scale, weight.block_scale)
        own: list[Any] = [None if field is None else field[index] for field in fields]
        matrix.copy_(Quantized(weight.format, *own).dequantize())
    return values


def _absent_experts(keys: list[str], count: int) -> list[str]:
    numbered = filter(None, (re.fullmatch(r"(.*experts\.)\d+(\..*)", key) for key in keys))
    kinds = {match.groups() for match in numbered}
    return sorted({f"{a}{number}{b}" for a, b in kinds for number in range(count)} - set(keys))


def owner_of(name: str) -> str:
    """The name of the module that holds this tensor or module."""
    return name.rpartition(".")[0]
