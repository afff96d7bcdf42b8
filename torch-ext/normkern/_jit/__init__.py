"""Compiles each family of CUDA kernels on first use, where there is no prebuilt binary."""

from .loader import load_kernels
from .messages import BuildError

__all__ = ["BuildError", "load_kernels"]
