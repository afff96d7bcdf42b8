"""The calls that take each path of the op, which torch-ext/binding/experts.cpp chooses."""

from __future__ import annotations

from typing import NamedTuple

from ops.support.placement import DENSE, Layout, place

from .mixtures import Routing

EXPERTS = 6
# Slots are few up to 256 of them, and up to 8 for each expert. Others are sorted by expert.
FEW, SORTED = Routing(16, 3, EXPERTS), Routing(17, 3, EXPERTS)
# The first experts get more than a tile of tokens.
TILES = Routing(150, 3, EXPERTS, "skewed")
FEW_AND_MANY = {"few slots": FEW, "many slots": TILES}


class Path(NamedTuple):
    routing: Routing
    plan: str = "default plan"
    layout: Layout = DENSE  # The input's.

    def tokens(self, experts, device, **dtypes):
        arguments = experts.tokens(self.routing, device, **dtypes)
        return {**arguments, "input": place(arguments["input"], self.layout)}


# As on a GB10, plain bf16 weights take our own grouped product, and not PyTorch's.
PATHS = {
    "few slots": Path(FEW),
    "many slots": Path(TILES),
    "one token": Path(Routing(1, 4, EXPERTS), "few-rows plan"),
    "few slots on one multiprocessor": Path(FEW, "many-rows plan"),
    "the fewest sorted slots": Path(SORTED, "GB10's plan"),
    "many slots on a GB10": Path(TILES, "GB10's plan"),
    "many slots on one multiprocessor": Path(TILES, "many-rows plan"),
    "few slots, misaligned": Path(FEW, layout=Layout(1)),
    "many slots, misaligned": Path(TILES, layout=Layout(1)),
}


def paths_on(device):
    """The CPU has only one path, so there it is enough to see few slots and many."""
    return PATHS if device.type == "cuda" else {name: PATHS[name] for name in FEW_AND_MANY}


def describe(arguments):
    """All that chooses a call's path, but for the launch plan."""
    x, index, stack = (arguments[name] for name in ("input", "index", "gate_up"))
    (experts, rows, _), offsets = stack.data.shape, [t.data.data_ptr() % 16 for t in (x, stack)]
    return (
        f"[T={len(x)} of {x.dtype}, k={index.shape[1]} of {index.dtype}, E={experts}, "
        f"H={x.shape[1]}, I={rows // 2}, {getattr(stack, 'format', 'plain')}; input and gate_up "
        f"have strides {x.stride()} and {stack.data.stride()}, and start {offsets} bytes into a "
        "vector]"
    )
