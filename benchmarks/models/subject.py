"""What a workload builds: a model, and the step of it that is timed."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Step:
    """`run` is timed. `reset` is not, and makes the next run the same work again."""

    run: Callable[[], Tensor]
    reset: Callable[[], object] = lambda: None


def compile_blocks(model: nn.Module, backend: str) -> None:
    """Compiles each block by itself. diffusers and transformers both name their block classes."""
    names = getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", ())
    blocks = [module for module in model.modules() if type(module).__name__ in names]
    if not blocks:
        raise ValueError(f"{type(model).__name__} names no blocks to compile")
    for block in blocks:
        block.compile(backend=backend)


@dataclass(frozen=True)
class Subject:
    """The functions take a variant of `model`. `resized` is the step at another resolution."""

    model: nn.Module
    shape: str
    step: Callable[[nn.Module], Step]
    resized: Callable[[nn.Module], Step] | None = None
    compile: Callable[[nn.Module, str], None] = compile_blocks
