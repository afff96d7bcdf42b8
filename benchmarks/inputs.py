"""Random inputs on which a wrong kernel cannot look right."""

import math

import torch
from torch import Tensor


class Draw:
    """A seeded source of tensors on one device."""

    def __init__(self, device: str, seed: int = 0) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def rows(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Rows that are off centre and differ in size, so that each needs its own statistics."""
        sizes = torch.empty(*shape[:-1], 1, dtype=dtype, device=self.device)
        sizes.uniform_(0.5, 1.0, generator=self._generator)
        return self._normal(shape, dtype, mean=0.25, std=1.0).mul_(sizes)

    def weight(self, width: int, dtype: torch.dtype) -> Tensor:
        return self._normal((width,), dtype, mean=1.0, std=0.1)

    def bias(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._normal(shape, dtype, mean=0.0, std=0.1)

    def angles(self, shape: tuple[int, ...]) -> Tensor:
        angles = torch.empty(shape, device=self.device)
        return angles.uniform_(-math.pi, math.pi, generator=self._generator)

    def _normal(
        self, shape: tuple[int, ...], dtype: torch.dtype, mean: float, std: float
    ) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        return tensor.normal_(mean, std, generator=self._generator)
