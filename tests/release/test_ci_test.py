"""The tests marked for kernel-builder's ci-test, with only the files and packages that it has."""

import re
from importlib import metadata

import pytest
from checkout import python
from ci_tools import ROOT, require_module
from packaging.requirements import Requirement

from normkern._jit.sources import read_sources, write_files

pytestmark = pytest.mark.xdist_group("release")

# The rest of the suite runs every case. One of each test shows whether it needs a missing file.
FIRST_CASES = """
import pytest

@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = {(item.path, item.originalname): item for item in reversed(items)}.values()
"""


def copy_the_builders_sources(tree):
    """No pyproject.toml, so none of pytest's settings, and no scripts, benchmarks or data."""
    python_files = (*ROOT.glob("torch-ext/**/*.py"), *ROOT.glob("tests/**/*.py"))
    write_files(tree, read_sources(ROOT).files)
    write_files(tree, {path.relative_to(ROOT): path.read_bytes() for path in python_files})


def link_packages(folder, *names):
    """Fills `folder` with links to these installed packages and to what they require."""
    folder.mkdir()
    wanted, seen = [Requirement(name) for name in names], set()
    while wanted:
        requirement = wanted.pop()
        if requirement in seen:
            continue
        seen.add(requirement)
        package = metadata.distribution(requirement.name)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / entry).is_symlink():
                (folder / entry).symlink_to(package.locate_file(entry))
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or any(map(needed.marker.evaluate, extras)):
                wanted.append(needed)


def test_the_marked_tests_pass_there(binary, tmp_path):
    require_module("kernels")
    tree, packages = tmp_path / "source", tmp_path / "packages"
    copy_the_builders_sources(tree)
    link_packages(packages, "torch", "numpy", "kernels", "pytest")  # Its torch brings NumPy.
    (packages / "first_cases.py").write_text(FIRST_CASES)
    output = python(
        "-S",  # Hides every other package.
        *("-m", "pytest", tree / "tests", "-m", "kernels_ci", "-p", "no:cacheprovider"),
        *("-p", "first_cases"),
        cwd=tmp_path,
        PYTHONPATH=f"{binary}:{packages}",
        LOCAL_KERNELS=f"org/normkern={binary.parent}",
    )
    assert re.search(r"\b\d{2,} passed", output)
    assert "PytestUnknownMarkWarning" not in output
