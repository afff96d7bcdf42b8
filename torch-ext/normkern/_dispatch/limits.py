"""Lets tests plan launches as another GPU would."""

from .library import define

# The limits replace what the plan knows of the device of `on`, and 0 restores the device's own.
# Clusters never grow beyond what the device has. `sm_12x` plans for the register limits of that
# code, whose smaller blocks fit any GPU's kernels. The CPU path has no plan.
impose_limits = define(
    "common",
    "impose_limits(Tensor on, int multiprocessors, int cluster_blocks, bool sm_12x) -> ()",
    cpu=lambda *_: None,
    fake=lambda *_: None,
    gradient=None,
)
