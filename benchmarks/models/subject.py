"""What a workload builds: a model, and the step of it that is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

# One call of a variant, as a user makes it. Each call does the same work, and returns its result.
Step = Callable[[], Tensor]


def compile_blocks(model: nn.Module, backend: str) -> None:
    """Compiles each block by itself. diffusers and transformers both name their block classes."""
    names = getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", ())
    blocks = [module for module in model.modules() if type(module).__name__ in names]
    if not blocks:
        raise ValueError(f"{type(model).__name__} names no blocks to compile")
    for block in blocks:
        block.compile(backend=backend)


def backpropagate(loss: Tensor, model: nn.Module, early: Tensor) -> Tensor:
    """Returns the gradient of `early`, and frees the others as a training loop does.

    The loss of random weights is the same for any model. An early parameter's gradient depends on
    every block, in both directions.
    """
    loss.backward()
    gradient = early.grad
    assert gradient is not None
    model.zero_grad()
    return gradient


@dataclass(frozen=True)
class Subject:
    """The functions take a variant of `model`. `resized` is the step at another resolution."""

    model: nn.Module
    shape: str
    run: Callable[[Any], Tensor]
    resized: Callable[[Any], Tensor] | None = None
    compile: Callable[[nn.Module, str], None] = compile_blocks
