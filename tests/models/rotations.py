"""Finds transformers' rotary functions, and guesses at the calls that each one takes."""

import importlib
import inspect
import itertools
import re
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

from .compare import normal

BATCH, HEADS, TOKENS, WIDTH = 2, 4, 9, 32
FUNCTION = re.compile(r"^def (\w*apply\w*(?:rot|rope)\w*)\(", re.MULTILINE)
ROTATED = ("q", "k", "x", "xq", "xk", "query", "key", "tensor", "hidden_states")


class Caller(nn.Module):
    """An attention, reduced to the call."""

    def __init__(self, function):
        super().__init__()
        self.apply_rotary = function

    def forward(self, *args):
        return self.apply_rotary(*args)


def functions():
    """By the model's name and their own."""
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        for name in FUNCTION.findall(path.read_text(encoding="utf-8")):
            try:
                module = importlib.import_module(
                    f"transformers.models.{path.parent.name}.{path.stem}"
                )
            except (ImportError, RuntimeError):
                continue  # It needs a package that is not installed.
            yield f"{path.parent.name}.{name}", getattr(module, name)


def calls(function, device, dtype, table_dtype):
    """The arguments and the result of each guess after which the inputs have kept their shapes."""
    signature = inspect.signature(getattr(function, "forward", function))
    names = [
        name
        for name, p in signature.parameters.items()
        if name in (*ROTATED, "cos", "sin") or (p.default is p.empty and p.kind != p.VAR_KEYWORD)
    ]
    for layout, width in itertools.product(_LAYOUTS, (WIDTH, WIDTH // 2, WIDTH // 4)):
        shape, arrange, table_shape = layout
        args, shapes = [], []
        for seed, name in enumerate(names):
            if name in ROTATED:
                args.append(arrange(normal(*shape, WIDTH, device=device, dtype=dtype, seed=seed)))
                shapes.append(args[-1].shape)
                continue
            table = normal(*table_shape, width, device=device, dtype=table_dtype, seed=seed)
            is_complex = name.startswith("freqs_ci")
            args.append(torch.polar(table.float().abs(), table.float()) if is_complex else table)
        try:
            result = function(*args)
        except Exception:
            continue
        if [y.shape for y in tree_leaves(result)] == shapes:
            yield args, result


# The leading sizes of queries in memory, the view that is rotated, and those sizes of the tables.
_LAYOUTS = [
    ((BATCH, TOKENS, HEADS), lambda x: x.transpose(1, 2), (BATCH, TOKENS)),
    ((BATCH, TOKENS, HEADS), lambda x: x.transpose(1, 2), (TOKENS,)),
    ((BATCH, TOKENS, HEADS), lambda x: x, (BATCH, TOKENS)),
    ((TOKENS, HEADS), lambda x: x, (TOKENS,)),
]
