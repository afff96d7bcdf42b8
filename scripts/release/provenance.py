"""Tells whether a variant was built from this checkout."""

from __future__ import annotations

import functools
import re
import subprocess

from normkern._jit.sources import own_sources

from . import ROOT
from .variant import source_hash


def is_from_checkout(identifier: str) -> bool:
    """Our variants' ids hold a hash of the sources, and kernel-builder's the short git commit."""
    match = re.fullmatch(r"_normkern_[a-z]+_([0-9a-f]{7,})(_cuda|_cpu)?", identifier)
    return match is not None and (match[1] == source_hash() or _commit().startswith(match[1]))


@functools.cache
def _commit() -> str:
    """The commit that the sources are identical to, or nothing."""
    changes = _git("status", "--porcelain", "--", "torch-ext/normkern", *own_sources().files)
    return "" if changes else _git("rev-parse", "HEAD")


def _git(*arguments: str) -> str:
    result = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    return "" if result.returncode else result.stdout.strip()
