"""What `cudagraph` has replayed, and why it has replayed no more."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(repr=False)
class ReplayReport:
    """Each call of the model's `generate` updates it.

    Attributes:
        reason: why the latest call did not replay, or stopped replaying; otherwise None. Before
            the first call, what is already known to be in the way.
        replayed: the one-token steps of all calls that came from a graph.
        captures: the graphs that were captured for them.
    """

    reason: str | None = None
    replayed: int = 0
    captures: int = 0

    def __repr__(self) -> str:
        counts = f"normkern replayed {self.replayed} steps from {self.captures} CUDA graphs"
        return f"{counts}\ngenerate runs eagerly: {self.reason}" if self.reason else counts
