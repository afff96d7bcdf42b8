"""Finds what .ci/install_tools installs. A missing tool skips a test, except in CI."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("NORMKERN_TOOLS", ROOT / ".venv/tools"))


def installed(path):
    return TOOLS / path if (TOOLS / path).exists() else _missing(TOOLS / path)


def on_path(program):
    return shutil.which(program) or _missing(program)


def _missing(tool):
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up(f"needs {tool}, which .ci/install_tools installs")
