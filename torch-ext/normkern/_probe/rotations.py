"""Finds which rotary embedding a function computes, for arguments like those of one call.

Such functions share no signature. So a probe repeats the call with smaller, random tensors, and
searches for the views of the tables and the options under which `rope` gives the same bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ..ops.rope import operators
from ..ops.rope.options import PAIRINGS, Rotation
from .isolation import MaybeDtype, Skip, autocast_to
from .samples import Sampler, strides
from .sandbox import SlicingSandbox
from .sizes import ComparableSize

# In a sample, each leading size becomes one of these. No width is then mistaken for one.
_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31)
_ALL, _EVEN, _ODD = (None, None, None), (0, None, 2), (1, None, 2)


class Outline(NamedTuple):
    """What a probe keeps of a tensor argument. Sizes that were equal still are."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]  # The dimensions as they lie in memory, the outermost first.


class TableView(NamedTuple):
    """How to get a table for `rope` from one of the function's tensors."""

    position: int
    is_complex: bool
    columns: tuple[Any, Any, Any]  # A slice's start, stop and step.
    dims: tuple[int | None, ...]  # For each leading dimension of the input, the table's if any.

    def shape(self, table: Sequence[int]) -> tuple[int, ...]:
        return (*(1 if dim is None else table[dim] for dim in self.dims), table[-1])

    def of(self, table: Tensor, shape: Sequence[int] | None) -> Any:
        """`shape` is None if the table broadcasts as it is. A complex one gives both its parts."""
        if shape is not None:
            table = table.view(shape)
        if self.columns != _ALL:
            table = table[..., slice(*self.columns)]
        return torch.view_as_real(table.resolve_conj()).unbind(-1) if self.is_complex else table


class Turn(NamedTuple):
    """How one of the function's results comes from the tensor at `position`."""

    position: int
    cos: TableView
    sin: TableView
    rotation: Rotation
    negates_sin: bool = False
    narrows_tables: bool = False  # They are cast to the input's dtype first.
    widens_input: bool = False  # The result is fp32, because the tables are.

    def tables(
        self, tensors: Sequence[Tensor], shape: Sequence[int] | None
    ) -> tuple[Tensor, Tensor]:
        cos = self.cos.of(tensors[self.cos.position], shape)
        cos, sin = (
            cos if self.cos.is_complex else (cos, self.sin.of(tensors[self.sin.position], shape))
        )
        x = tensors[self.position]
        if self.narrows_tables:
            cos, sin = cos.to(x.dtype), sin.to(x.dtype)
        if not cos.device == sin.device == x.device:  # Some models keep their tables on the CPU.
            cos, sin = cos.to(x.device), sin.to(x.device)
        return cos, -sin if self.negates_sin else sin

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        x = tensors[self.position]
        tables = self.tables(tensors, self.cos.shape(tensors[self.cos.position].shape))
        return operators.rope(x.float() if self.widens_input else x, *tables, *self.rotation.pack())


class Rotary(NamedTuple):
    turns: tuple[Turn, ...]
    container: type | None  # Of the results, unless there is only one.


def outlines(tensors: Sequence[tuple[Any, ...]]) -> tuple[Outline, ...]:
    """Of tensors that are given by their dtype, shape and strides."""
    widths = [shape[-1] for _, shape, _ in tensors]
    sizes = dict.fromkeys(size for _, shape, _ in tensors for size in shape[:-1] if size != 1)
    primes = [prime for prime in _PRIMES if all(width % prime for width in widths)]
    if 0 in (*sizes, *widths) or len(sizes) > len(primes):
        raise Skip("its arguments are empty, or have too many dimensions")
    small = {1: 1, **dict(zip(sizes, primes))}

    def order(shape: Sequence[int], steps: Sequence[int]) -> tuple[int, ...]:
        moving = [dim for dim in range(len(shape)) if shape[dim] != 1 and steps[dim] != 0]
        by_stride = iter(sorted(moving, key=lambda dim: -steps[dim]))
        return tuple(next(by_stride) if dim in moving else dim for dim in range(len(shape)))

    return tuple(
        Outline(dtype, (*(small[size] for size in shape[:-1]), shape[-1]), order(shape, steps))
        for dtype, shape, steps in tensors
    )


def recognise(
    call: Callable[[list[Tensor]], Any],
    arguments: Sequence[Outline],
    device: torch.device,
    autocast: MaybeDtype,
) -> Rotary:
    """`call` runs the function with the given tensors in place of its own."""
    sampler = Sampler()
    tensors = [_sample(sampler, outline, device) for outline in arguments]
    sandbox = _RotarySandbox({size for t in tensors for size in t.shape[:-1]} - {1})
    with autocast_to(device, autocast), torch.enable_grad():
        given = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
        result = sandbox.run(lambda: call(given), given)

    container = type(result) if type(result) in (tuple, list) else None
    results = result if container else [result]
    if not 0 < len(results) < len(tensors) or any(type(y) is not Tensor for y in results):
        raise Skip("it does not return its first arguments, rotated")
    turns = (_find_turn(tensors, i, len(results), y.detach()) for i, y in enumerate(results))
    return Rotary(tuple(turns), container)


class _RotarySandbox(SlicingSandbox):
    leading_size = ComparableSize

    def __init__(self, primes: set[int]) -> None:
        super().__init__(row_rank=1)
        self._primes = primes

    def is_leading(self, tensor: Tensor, dim: int) -> bool:
        size = tensor.shape[dim]
        return size > 0 and any(size % prime == 0 for prime in self._primes)


def _sample(sampler: Sampler, outline: Outline, device: torch.device) -> Tensor:
    dtype, shape, order = outline
    empty = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    return empty.copy_(2 * sampler.normal(shape, dtype if dtype.is_complex else torch.float32))


def _find_turn(tensors: list[Tensor], position: int, first_table: int, expected: Tensor) -> Turn:
    x = tensors[position]
    if expected.is_complex():
        raise Skip("its results are complex")
    if x.shape != expected.shape or x.stride(-1) != 1:
        raise Skip("its results do not have its arguments' shapes, in dense rows")
    in_fp32 = [t.to(torch.complex64 if t.is_complex() else torch.float32) for t in tensors]
    for turn in _arrangements(tensors, position, first_table):
        if torch.allclose(turn.run(in_fp32), expected.float(), rtol=0.05, atol=0.2):
            for rounded in _roundings(turn, x, expected):
                try:
                    actual = rounded.run(tensors)
                except ValueError as error:
                    raise Skip(f"for the kernel, {error}") from None
                same_kind = actual.dtype == expected.dtype and strides(actual) == strides(expected)
                if same_kind and torch.equal(actual, expected):
                    return rounded
            raise Skip("it rounds or lays out its result in a way that the kernel does not")
    raise Skip("it is not a rotation that the kernel has")


def _arrangements(tensors: list[Tensor], position: int, first_table: int) -> Iterator[Turn]:
    """Every way to pair the input's columns, and to read cosines and sines from the tables."""
    x = tensors[position]
    for cos, sin in _table_views(tensors, x, first_table):
        width = len(range(tensors[cos.position].shape[-1])[slice(*cos.columns)])
        if width != len(range(tensors[sin.position].shape[-1])[slice(*sin.columns)]):
            continue
        for turned, pairing, negates in itertools.product((width, 2 * width), PAIRINGS, (0, 1)):
            if 0 < turned <= x.shape[-1] and turned % 2 == 0:
                yield Turn(position, cos, sin, Rotation(pairing, turned), bool(negates))


def _table_views(
    tensors: list[Tensor], x: Tensor, first_table: int
) -> Iterator[tuple[TableView, TableView]]:
    tables = range(first_table, len(tensors))
    real = [i for i in tables if tensors[i].is_floating_point()]
    sources = [(i, i) for i in tables if tensors[i].is_complex()]
    for cos, sin in (*sources, *itertools.permutations(real, 2)):
        table, is_complex = tensors[cos], cos == sin
        if table.shape != tensors[sin].shape:
            continue
        half = (None, table.shape[-1] // 2, None)
        cuts = [(_ALL, _ALL), (half, half), (_EVEN, _EVEN)] + [(_EVEN, _ODD)] * (not is_complex)
        for (of_cos, of_sin), dims in itertools.product(cuts, _placements(table, x)):
            yield TableView(cos, is_complex, of_cos, dims), TableView(sin, is_complex, of_sin, dims)


def _placements(table: Tensor, x: Tensor) -> Iterator[tuple[int | None, ...]]:
    """The ways in which the table's leading dimensions, in their order, can meet the input's."""
    own = [dim for dim in range(table.dim() - 1) if table.shape[dim] != 1]
    for targets in itertools.combinations(range(x.dim() - 1), len(own)):
        placed = dict(zip(targets, own))
        if all(x.shape[target] == table.shape[dim] for target, dim in placed.items()):
            yield tuple(map(placed.get, range(x.dim() - 1)))


def _roundings(turn: Turn, x: Tensor, expected: Tensor) -> Iterator[Turn]:
    once = turn.rotation._replace(contiguous=expected.is_contiguous() and not x.is_contiguous())
    rotations = [once, once._replace(stepwise=True), once._replace(contracted=True)]
    # A sample seldom shows whether a product was contracted. CUDA's complex ones are.
    if turn.cos.is_complex and x.is_cuda:
        rotations.reverse()
    for narrows, rotation in itertools.product((False, True), rotations):
        yield turn._replace(
            rotation=rotation, narrows_tables=narrows, widens_input=expected.dtype != x.dtype
        )
