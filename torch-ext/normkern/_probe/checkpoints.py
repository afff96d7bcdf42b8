"""Makes the repeated pass of a non-reentrant checkpoint take the path that the first pass took.

A fusion saves other tensors than its steps do, and checkpointing matches the two passes' tensors
by position. But a hook, such as those of `FlopCounterMode`, may be there in one pass only. So the
first pass records each obstacle to a fusion, and the repeated pass meets exactly those.

`_current_pass` uses PyTorch's private names, to find the checkpoint that is running.
"""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

# For each obstacle, such as the id of a module with hooks, the checkpoints that have met it, and
# how many tensors each had saved by then. An earlier call of the same module may have been fused.
obstacles: dict[Hashable, dict[int, int]] = {}


class _Pass(NamedTuple):
    checkpoint: Any
    is_repeated: bool
    saved: int  # The number of tensors so far.


def as_in_first_pass(key: Hashable, is_obstacle: bool) -> bool:
    """`is_obstacle`, except in a repeated pass, which gets the first pass's answer."""
    if not is_obstacle and key not in obstacles:
        return False
    current = _current_pass()
    if current is None:
        return is_obstacle
    checkpoint = id(current.checkpoint)
    was_obstacle = obstacles.get(key, {}).get(checkpoint, math.inf) <= current.saved
    if current.is_repeated or was_obstacle or not is_obstacle:
        return was_obstacle
    obstacles.setdefault(key, {})[checkpoint] = current.saved
    weakref.finalize(current.checkpoint, _forget, key, checkpoint)
    return True


def _forget(key: Hashable, checkpoint: int) -> None:
    del obstacles[key][checkpoint]
    if not obstacles[key]:
        del obstacles[key]


def _current_pass() -> _Pass | None:
    """Of the checkpoint that receives the tensors which are saved now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    pack = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or ()))
    if "target_frame_ref" in cells:
        frame = cells["target_frame_ref"].cell_contents()
        return _Pass(frame, True, frame.recomp_counter[cells["gid"].cell_contents])
    if "frame" in cells:
        frame = cells["frame"].cell_contents
        return _Pass(frame, False, len(frame.weak_holders))
    return None
