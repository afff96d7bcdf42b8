"""Takes our forward off a module that only ever gets small inputs, and puts it back in time.

Even a forward that only looks at its input's size slows such a model by several percent. So among
the modules that have the same place in the blocks of a model, only one keeps looking. It wakes the
others when its own input has grown by as much as would make one of theirs large.

A wrong guess costs a fusion and never an answer, since a dormant module runs its stock code.
"""

from __future__ import annotations

import copy
import math
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from .._probe.checkpoints import as_in_first_pass
from .places import free_place, is_ours

DORMANT = "_normkern_dormant"  # The attribute that holds our forward meanwhile.


class Peers:
    """Modules whose names differ only in their numbers. The first that is called keeps watch."""

    def __init__(self) -> None:
        self.watcher: int | None = None
        self.share = math.inf  # Of a large tensor, that the watcher's input last had.
        self.wakes_at = math.inf
        self.dormant: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

    def wake_all(self) -> None:
        self.wakes_at = math.inf
        with suppress(KeyError):  # No iterator, as another thread may add a module meanwhile.
            while True:
                wake(self.dormant.popitem()[1])

    def __deepcopy__(self, memo: dict[int, Any]) -> Peers:
        return Peers()


class PeersByName(defaultdict[str, Peers]):
    def __init__(self) -> None:
        super().__init__(Peers)

    def of(self, name: str) -> Peers:
        return self[re.sub(r"\b\d+\b", "*", name)]


class Watch:
    """What one module knows of the sizes of its calls."""

    def __init__(self, peers: Peers) -> None:
        self.peers, self._has_been_large, self._has_been_dormant = peers, False, False
        self.usual_share: float | None = None  # Another call with this one would change nothing.

    def runs_kernels(self, module: nn.Module, share: float) -> bool:
        """For a call of our forward whose input has that share of a large tensor."""
        peers, state = self.peers, vars(module)
        if peers.watcher is None or peers.watcher == id(self):
            peers.watcher, peers.share, self.usual_share = id(self), share, share
            if share >= peers.wakes_at:
                peers.wake_all()
        elif share >= 1:
            self._has_been_large = True
            self.usual_share = None if self._has_been_dormant else share
            # A checkpoint's repeated pass has to save what the first saved, which may have been
            # the stock code's. Only a first pass that came through here has left a record.
            return not self._has_been_dormant or as_in_first_pass((id(module), DORMANT), True)
        elif (
            not self._has_been_large
            and share > 0
            and 0 < peers.share < math.inf
            and is_ours(forward := state.get("forward"))
        ):
            self._has_been_dormant = True
            peers.wakes_at = min(peers.wakes_at, peers.share / share)
            state.pop("forward", None)  # Two threads may be here at once.
            state[DORMANT] = forward
            peers.dormant[id(module)] = module
        return share >= 1

    def __deepcopy__(self, memo: dict[int, Any]) -> Watch:
        return Watch(copy.deepcopy(self.peers, memo))


def wake(module: nn.Module) -> None:
    """Our forward goes inside a hook that has come meanwhile. Any other forward stays as it is."""
    method = vars(module).pop(DORMANT, None)
    if method is not None and (place := free_place(module, "forward", type(module).forward)):
        place[0][place[1]] = method
