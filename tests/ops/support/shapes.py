"""The widths, shapes and launch plans that reach each kernel."""

from __future__ import annotations

from typing import NamedTuple

import torch

# Between them these reach every kernel variant, with whole vectors and with a ragged end.
WIDTHS = (
    *(1, 13, 64, 72, 128, 256, 512, 769, 1024),  # Several rows to a warp or block.
    *(2048, 2880, 3584, 4096, 7168, 8191, 8192, 16_384, 16_391, 32_768),  # One block to a row.
    *(65_536, 70_001, 131_072, 262_144),  # A cluster of blocks to a row.
    *(262_152, 262_147),  # Streamed.
)
# One of each of those kinds, for tests with a sweep of their own. Every format divides them.
KINDS_OF_WIDTH = (128, 2304, 41_088, 262_272)

# Arguments of `impose_limits` that send a small input down each kind of launch.
PLANS = {
    "default plan": (0, 0, False),
    "many-rows plan": (1, 0, False),
    "few-rows plan": (100_000, 0, False),
    "plan without clusters": (1, 1, False),
}
# For the ops that take another path there. `--gb10` imposes it on every test.
PLANS_WITH_GB10 = {**PLANS, "GB10's plan": (48, 1, True)}


def shape_for(width):
    """Enough rows to fill several blocks and leave the last one short, and never under three."""
    return 3, min(343, max(1, 2**16 // (3 * width))), width


def shapes_of_one_pass(device):
    """Each multiprocessor gets a few rows, whose teams of one to four warps then share a block."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    rows_and_widths = ((7, 392), (5, 1026), (4, 1474), (3, 1480), (2, 2002))
    return [(1, rows * multiprocessors - 1, width) for rows, width in rows_and_widths]


Shape = tuple[int, ...]


class Shapes(NamedTuple):
    """The shapes of the result that `contract/` gives a case. The first dimension is the batch."""

    small: Shape
    several_blocks: Shape
    fetched_ahead: Shape  # More rows than a GPU holds at once.
    traced: tuple[Shape, Shape]  # In neither are two sizes equal, or they would share a symbol.
    routes: list[Shape]  # A tiny one for each route through the op's Python code.
    launches: list[Shape]  # Two samples for each kind of launch, the narrowest first.
    wide: list[Shape]  # Many threads share a row.
    empty: list[Shape]
    strided: list[Shape]  # With a dimension for each stride. The first has a ragged end.
    awkward: list[Shape]  # Each ends its rows in another part of a vector or a block.
    batched: list[Shape]  # One small sample each, of which a test takes thousands.
    isolated: list[Shape]  # One sample each, which a test puts between samples of garbage.
    # Only a case that makes the matching promise needs these.
    one_launch: list[Shape] = ()
    shifted: list[Shape] = ()  # For operands at every address within a vector.
    forward_sweep: list[Shape] = ()
    backward_sweep: list[Shape] = ()
    long_sums: list[Shape] = ()  # Enough rows to measure the error of a parameter's gradient.


ROW_SHAPES = Shapes(
    small=(3, 7, 264),
    several_blocks=(33, 2304),
    fetched_ahead=(4097, 4096),
    traced=((2, 5, 256), (3, 131, 384)),
    routes=[(2, 3, 128)],
    launches=[(2, 2, 128), (2, 2, 2304), (2, 1, 41_088), (2, 1, 262_272)],
    wide=[(2, 2, width) for width in KINDS_OF_WIDTH[2:]],
    empty=[(0, 4096), (2, 0, 4096)],
    strided=[(2, 3, 2, 5, width) for width in (13, 136, 128, 1152, 256)],
    awkward=[
        (3, width) for width in (1, 13, 72, 769, 2880, 3584, 8191, 41_088, 70_001, 262_147, 262_152)
    ],
    batched=[(1, 72), (1, 2880)],
    isolated=[(1, width) for width in (13, 64, *KINDS_OF_WIDTH[:3])],
    one_launch=[(3, 11, 4096), (2, 1, 65_536)],
    shifted=[(1, width) for width in (72, 769, 4096, 40_001)],
    forward_sweep=[shape_for(width) for width in WIDTHS],
    backward_sweep=[shape_for(width) for width in WIDTHS[1:]],
    long_sums=[(2, 9, 72), (2, 9, 4096)],
)
# For the cases beside an op's plain call: one width of each kind, whole and ragged.
FEWER_ROW_SHAPES = ROW_SHAPES._replace(
    backward_sweep=[
        shape_for(width) for width in (13, 72, 769, 4096, 8191, 16_384, 41_088, 70_001, 262_152)
    ]
)

# [samples, tokens, heads, width]. Every width is even, as a rotation needs. The families that use
# these sweep the widths in tests of their own.
HEAD_SHAPE = (2, 5, 3, 64)
HEAD_SHAPES = Shapes(
    small=HEAD_SHAPE,
    several_blocks=(3, 67, 3, 64),
    fetched_ahead=(4097, 1, 32, 128),
    traced=(HEAD_SHAPE, (7, 11, 3, 64)),
    routes=[(2, 2, 3, 64), (2, 2, 3, 8200)],  # The second is too wide to fuse.
    launches=[(2, 3, 4, 128), (2, 3, 2, 26), (2, 1, 1, 2304), (2, 1, 1, 8200)],
    wide=[(9, 2, 2, 1024), (5, 1, 1, 8192), (2, 1, 1, 40_008)],
    empty=[(0, 5, 3, 64), (2, 0, 3, 64)],
    strided=[(2, 3, 2, 5, width) for width in (26, 128, 32)],
    awkward=[(2, 3, 2, 5, width) for width in (26, 64, 128)],
    batched=[(1, 1, 1, 32), (1, 1, 1, 72), (1, 1, 9, 128)],
    isolated=[(1, 1, 1, width) for width in (26, 64, 2304)],
    one_launch=[(3, 11, 4, 128), (3, 11, 4, 26)],
    shifted=[(1, 1, 1, 26), (1, 1, 3, 128)],
    forward_sweep=[(3, 17, 4, 128)],
    backward_sweep=[(3, 17, 4, 128)],
    long_sums=[(3, 17, 4, 128)],
)
