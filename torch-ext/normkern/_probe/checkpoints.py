"""Makes the repeated pass of a non-reentrant checkpoint take the path that the first pass took.

A fusion saves other tensors than its steps do, and checkpointing matches the two passes' tensors
by position. But a hook, such as those of `FlopCounterMode`, may be there in one pass only. So the
first pass records each obstacle to a fusion, and the repeated pass meets exactly those.

`_current_pass` uses PyTorch's private names, to find the checkpoint that is running.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Hashable
from typing import Any

import torch

# For each obstacle, such as the id of a module with hooks, the checkpoints that have met it.
obstacles: dict[Hashable, set[int]] = {}


def as_in_first_pass(key: Hashable, is_obstacle: bool) -> bool:
    """`is_obstacle`, except in a repeated pass, which gets the first pass's answer."""
    if not is_obstacle and key not in obstacles:
        return False
    checkpoint, is_repeated = _current_pass()
    if checkpoint is None:
        return is_obstacle
    was_obstacle = id(checkpoint) in obstacles.get(key, ())
    if is_repeated or was_obstacle or not is_obstacle:
        return was_obstacle
    obstacles.setdefault(key, set()).add(id(checkpoint))
    weakref.finalize(checkpoint, _forget, key, id(checkpoint))
    return True


def _forget(key: Hashable, checkpoint: int) -> None:
    obstacles[key].discard(checkpoint)
    if not obstacles[key]:
        del obstacles[key]


def _current_pass() -> tuple[Any, bool]:
    """The checkpoint that receives the tensors which are saved now, and whether it is repeating."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    pack = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or ()))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False
