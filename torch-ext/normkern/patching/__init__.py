"""Puts the kernels into a model that knows nothing of them.

model      walks the model's `modules`, decides for each, and makes the `report`
methods/   replaces a whole method, such as a norm's forward, that a probe has recognised
rewrite/   finds the patterns of `rules/` in a forward's source, and generates a new forward
steps/     the kinds of expression from which patterns are made
fusing/    chooses kernels for the steps that the new forward has put off
payoff     says whether a kernel is worth its host time
dormancy   takes our forward off the modules that only get small inputs
slots      swaps a module's method, and swaps it back
places     finds that method, also where another library's hook has moved it
"""

from .model import patch, patch_rmsnorm, unpatch
from .report import Report

__all__ = ["Report", "patch", "patch_rmsnorm", "unpatch"]
