"""Puts the kernels into a model that knows nothing of them.

model         walks the model and decides for each module
norms         replaces a whole method, which a probe has recognised; so do channel_norms and gates
rewrite/      finds the patterns of `rules/` in a forward's source, and builds a new forward
run/          what that forward calls: it puts steps off, and fuses them when their value is needed
slots         swaps a module's method, and swaps it back
"""

from .model import patch, patch_rmsnorm, unpatch
from .report import Report

__all__ = ["Report", "patch", "patch_rmsnorm", "unpatch"]
