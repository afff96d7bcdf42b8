"""What the builders of tiny models share: the size guard, random weights and a way to call one."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_ELEMENTS = 16_000_000
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Unavailable(Exception):
    """The stock model cannot be built or run. The message is the reason."""


@dataclass
class Tiny:
    model: nn.Module  # On the CPU, in fp32 and in eval mode.
    inputs: Callable[[torch.dtype], dict]  # Draws the forward's arguments, on the CPU.
    caller: Callable[[nn.Module], Callable] = lambda model: model  # Or a pipeline around it.

    def arguments(self, model, seed=0):
        """For `model`, which is a copy of ours on any device and in any dtype."""
        like = next(model.parameters())
        torch.manual_seed(seed)
        return tree_map_only(torch.Tensor, lambda x: x.to(like.device), self.inputs(like.dtype))

    def run(self, model, seed=0):
        """The floating-point outputs. The seed also fixes whatever the model itself draws."""
        leaves = tree_leaves(self.caller(model)(**self.arguments(model, seed)))
        return [y for y in leaves if isinstance(y, torch.Tensor) and y.is_floating_point()]


@contextmanager
def stock_failures(step):
    """Only for code that does not involve normkern, whose failures must not become skips."""
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        message = " ".join(str(error).split())[:200]
        raise Unavailable(f"{step}: {type(error).__name__}: {message}") from error


def built(construct, inputs):
    """A `Tiny` that is known to run. A size that was not shrunk is found before it is allocated."""
    with stock_failures("building"):
        with torch.device("meta"):
            outline = construct()
        size = sum(x.numel() for x in (*outline.parameters(), *outline.buffers()))
        if size > MAX_ELEMENTS:
            raise Unavailable(f"building: still has {size:,} elements")
        torch.manual_seed(0)
        tiny = Tiny(shaken(construct().float().eval()), inputs)
    with stock_failures("running"), torch.no_grad():
        outputs = tiny.run(tiny.model)
    if not outputs or not all(y.isfinite().all() for y in outputs):
        raise Unavailable("running: no finite output")
    return tiny


@torch.no_grad()
def shaken(model):
    """Norms start as ones, and modulations often as zeros, which would hide a wrong formula.

    The matrices get enough noise for every branch to matter beside the residual stream.
    """
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dim() <= 1 or "Norm" in type(module).__name__:
                scale = 0.2
            elif isinstance(module, CONVOLUTIONS):
                scale = 0.5 * parameter[0].numel() ** -0.5
            else:
                scale = 0.5 * max(parameter.shape[-1], 1) ** -0.5
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=scale)
    return model
