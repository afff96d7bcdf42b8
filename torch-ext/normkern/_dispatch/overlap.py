"""Refuses writes whose result would depend on the order in which rows are processed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Optional

from torch import Tensor

Named = Mapping[str, Optional[Tensor]]


def check_writes(outputs: Named, replaceable: Named, others: Named) -> None:
    """Each output is exactly one of `replaceable`, or shares no byte with any other tensor."""
    written = list(_present(outputs).items())
    for index, (name, output) in enumerate(written):
        if _overlaps_itself(output):
            raise ValueError(f"{name} overlaps itself")
        rivals = [*written[:index], *_present(others).items()]
        rivals += [item for item in _present(replaceable).items() if not _same(item[1], output)]
        for rival_name, rival in rivals:
            if not _disjoint(output, rival):
                raise ValueError(f"{name} overlaps {rival_name}")


def _present(tensors: Named) -> dict[str, Tensor]:
    return {name: t for name, t in tensors.items() if t is not None and t.numel() > 0}


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """Stride in bytes and size of each dimension that has more than one element."""
    dims = zip(tensor.stride(), tensor.shape)
    return [(stride * tensor.element_size(), size) for stride, size in dims if size > 1]


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.dtype, _steps(a)) == (b.data_ptr(), b.dtype, _steps(b))


def _overlaps_itself(tensor: Tensor) -> bool:
    extent = tensor.element_size()
    for stride, size in sorted(_steps(tensor)):
        if stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def _extent(tensor: Tensor, period: int) -> int:
    """The bytes that a tensor spans, once whole multiples of `period` are taken out."""
    return tensor.element_size() + sum((step % period) * (n - 1) for step, n in _steps(tensor))


def _disjoint(a: Tensor, b: Tensor) -> bool:
    # Slices of one buffer, such as Q and K, interleave: they are apart within each period of a
    # stride. Tensors that lie wholly apart are so within the period of the address space.
    periods = [2**64] + [stride for stride, _ in _steps(a) + _steps(b) if stride > 0]
    distance = b.data_ptr() - a.data_ptr()
    return any(_extent(a, p) <= distance % p <= p - _extent(b, p) for p in periods)
