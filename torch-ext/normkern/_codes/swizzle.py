"""The layout in which Blackwell's GEMMs read block scales: tiles of 128 rows by 4 columns."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, 128), round_up(columns, 4)


def swizzle(scales: Tensor) -> Tensor:
    """Pads `[rows, columns]` with zeros, and reorders each tile to (row % 32, row / 32, column)."""
    rows, columns = swizzled_shape(*scales.shape)
    padded = F.pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    return (
        padded.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).reshape(rows, columns)
    )


def unswizzle(buffer: Tensor, rows: int, columns: int) -> Tensor:
    padded_rows, padded_columns = swizzled_shape(rows, columns)
    tiles = buffer.reshape(padded_rows // 128, padded_columns // 4, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(padded_rows, padded_columns)[:rows, :columns]
