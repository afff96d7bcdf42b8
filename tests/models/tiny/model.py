"""What the builders of tiny models share: the size guard, random weights and a way to call one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_ELEMENTS = 16_000_000
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# No checkpoint holds the rotary tables, so `from_pretrained` leaves them as they were built.
ROTARY_TABLES = ["inv_freq", "freqs_cos", "freqs_sin"]


@dataclass
class Tiny:
    model: nn.Module  # On the CPU and in fp32.
    inputs: Callable[[torch.dtype], dict]  # Draws the forward's arguments, on the CPU.
    kept_in_fp32: list[str]  # Parts of the names of the tensors that a bf16 model keeps wide.
    caller: Callable[[nn.Module], Callable] = lambda model: model  # Or a pipeline around it.

    def to_bf16(self, model):
        """Gives a copy of our model the mix of dtypes that `from_pretrained` would load."""
        kept = [*self.kept_in_fp32, *ROTARY_TABLES]
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and not any(part in f".{name}." for part in kept):
                tensor.data = tensor.data.bfloat16()

    def arguments(self, model, seed=0):
        """For `model`, which is a copy of ours on any device and in any dtype."""
        like = min(model.parameters(), key=torch.Tensor.element_size)
        torch.manual_seed(seed)
        return tree_map_only(torch.Tensor, lambda x: x.to(like.device), self.inputs(like.dtype))

    def run(self, model, seed=0):
        """The floating-point outputs. The seed also fixes whatever the model itself draws."""
        leaves = tree_leaves(self.caller(model)(**self.arguments(model, seed)))
        return [y for y in leaves if isinstance(y, torch.Tensor) and y.is_floating_point()]


def random_model(construct):
    """In eval mode. A size that was not shrunk is found before it is allocated."""
    with torch.device("meta"):
        outline = construct()
    size = sum(x.numel() for x in (*outline.parameters(), *outline.buffers()))
    assert size <= MAX_ELEMENTS, f"{type(outline).__name__} still has {size:,} elements"
    torch.manual_seed(0)
    return _shaken(construct().float().eval())


@torch.no_grad()
def _shaken(model):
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
