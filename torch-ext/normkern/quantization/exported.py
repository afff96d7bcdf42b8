"""What a model gets when it reads a quantised weight under `torch.export`.

A program cannot hold a `DecodedWeight`, so it gets a decoded copy. A write to that would be lost.

PyTorch's private names: a tensor's version counter.
"""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor

from .._dispatch import private
from .._dispatch.private import tree_leaves, tree_map_only

# These change their first argument, and not its version.
_UNSEEN_WRITES = re.compile(r"__set__|_foreach_\w+_")


class ReadOnly(Tensor):
    """Each function runs on `copy`, so the program shows no trace of this class."""

    copy: Tensor

    def __new__(cls, copy: Tensor) -> ReadOnly:
        self = private.tensor_without_storage(cls, copy, copy.device)
        self.copy = copy
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = [each.copy for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        is_first = any(isinstance(each, cls) for each in tree_leaves(args[:1]))
        is_unseen_write = is_first and _UNSEEN_WRITES.fullmatch(func.__name__)
        args, kwargs = tree_map_only(cls, lambda each: each.copy, (args, kwargs or {}))
        before = _versions(copies)
        results = func(*args, **kwargs)
        if _versions(copies) != before or is_unseen_write:
            raise RuntimeError("torch.export cannot record a write to a quantised weight")

        def guarded(result: Tensor) -> Tensor:
            is_view = any(result.untyped_storage() is each.untyped_storage() for each in copies)
            return cls(result) if is_view else result

        return tree_map_only(Tensor, guarded, results)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(op, types, args, kwargs)


def _versions(tensors: list[Tensor]) -> list[int]:
    return [each._version for each in tensors if not each.is_inference()]
