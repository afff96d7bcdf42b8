"""Lets tests plan launches as another GPU would."""

from __future__ import annotations

from torch import Tensor

from .library import kernel_op


@kernel_op("(Tensor on, int multiprocessors, int cluster_blocks) -> ()", fake=lambda *_: None)
def impose_limits(on: Tensor, multiprocessors: int, cluster_blocks: int) -> None:
    """Replaces what the plan knows of the device of `on`; 0 restores the device's own value.

    Clusters never grow beyond what the device has. The CPU path has no plan.
    """
