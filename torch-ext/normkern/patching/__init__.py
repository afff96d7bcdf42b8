"""Puts the kernels into a model that knows nothing of them.

model        walks the model and decides for each module
recognition  which formula a norm computes            } by running the module's own forward
plans        how it rounds, for each mix of dtypes    } on a `standin`, inside the `sandbox`
activations  which activation a module computes       }
rewriting    finds fusable expressions in a forward's `source`
norms, fusions   what then runs on every call, through `calls` or the `shortcut`
slots        swaps a module's forward, and swaps it back
"""

from .model import patch, patch_rmsnorm, unpatch
from .report import Report

__all__ = ["Report", "patch", "patch_rmsnorm", "unpatch"]
