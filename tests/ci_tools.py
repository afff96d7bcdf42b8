"""Finds the tools that tests need. A missing one skips its tests, except in CI."""

import importlib.metadata
import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from normkern._jit import BuildError
from normkern._jit.targets import Target
from normkern._jit.toolchain import find_nvcc

ROOT = Path(__file__).parents[1]
TOOLS = Path(os.environ.get("NORMKERN_TOOLS", ROOT / ".venv/tools")).absolute()


def installed(path):
    if not (TOOLS / path).exists():
        _missing(f"{TOOLS / path}, which .ci/install_tools installs")
    return TOOLS / path


def on_path(program):
    return shutil.which(program) or _missing(f"{program} on the path")


def require_module(name, at_least=None):
    if importlib.util.find_spec(name) is None:
        _missing(f"the module {name}, from the `test` extra")
    if at_least and Version(importlib.metadata.version(name)) < Version(at_least):
        _missing(f"{name} {at_least} or later, from the `test` extra")


def nvcc_for(target):
    """The path of an nvcc with which the loader could build for `target`."""
    if torch.version.cuda is None:
        _missing("a CUDA build of torch")
    try:
        return find_nvcc([Target.parse(target)]).path
    except BuildError:
        _missing(f"an nvcc that knows {target}")


def _missing(tool):
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up(f"needs {tool}")
