"""The op namespace of a build from source. kernel-builder replaces this file in a prebuilt one."""

import torch

from ._jit.sources import own_sources

_NAMESPACE = own_sources().namespace

ops = getattr(torch.ops, _NAMESPACE)


def add_op_namespace_prefix(op_name: str) -> str:
    """The name under which torch knows this version's `op_name`."""
    return f"{_NAMESPACE}::{op_name}"
