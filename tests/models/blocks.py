"""Counts the blocks of a diffusion transformer, and those that `patch` has fused."""

from torch import nn


def block_names(model):
    """A block is a member of a `ModuleList` that holds a norm and is not inside another block."""
    names = []
    for parent_name, parent in model.named_modules():
        is_inside_a_block = any(parent_name.startswith(f"{name}.") for name in names)
        if isinstance(parent, nn.ModuleList) and not is_inside_a_block:
            children = parent.named_children()
            names += [f"{parent_name}.{key}" for key, child in children if _holds_a_norm(child)]
    return names


def fused_blocks(model, launchers):
    """The blocks among `launchers`, the modules whose own forward has launched a kernel.

    A patched norm inside a block does not count: the block's own arithmetic still runs as written.
    """
    return [name for name in block_names(model) if name in launchers]


def _holds_a_norm(module):
    return any("Norm" in type(part).__name__ for part in module.modules() if part is not module)
