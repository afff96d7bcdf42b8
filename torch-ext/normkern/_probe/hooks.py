"""Whether calling a module would run anything besides its forward.

It lists PyTorch's private names for the hooks of an `nn.Module`.
"""

from __future__ import annotations

import sys
from operator import attrgetter, itemgetter

from torch import nn
from torch.nn.modules import module as every_module

from .checkpoints import as_in_first_pass

OWN_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in OWN_HOOKS)
COMPILED_CALL = "_compiled_call_impl"
PLAIN_CALL = nn.Module.__call__

_own, _global = itemgetter(*OWN_HOOKS), attrgetter(*GLOBAL_HOOKS)


def has_hooks(module: nn.Module) -> bool:
    state = module.__dict__
    if state.get(COMPILED_CALL) or type(module).__call__ is not PLAIN_CALL:
        return True
    return as_in_first_pass(id(module), any(_own(state)) or any(_global(every_module)))


def is_bare(module: nn.Module) -> bool:
    """Whether a call would run its class's forward and nothing else."""
    own = module.__dict__.get("forward")
    # Removing a wrapper often leaves the class's forward behind as an instance attribute.
    if is_scripted(module) or (own is not None and own != type(module).forward.__get__(module)):
        return False
    return not has_hooks(module)


def original_method(cls: type[nn.Module], name: str = "forward") -> object:
    """The method from the class's own file, or None if another library has replaced it."""
    method = getattr(cls, name)
    is_original = getattr(method, "__globals__", None) is vars(sys.modules[cls.__module__])
    return method if is_original else None


def is_scripted(module: nn.Module) -> bool:
    """Whether it is TorchScript, which not every version of torch has a class for."""
    return "_c" in module.__dict__
