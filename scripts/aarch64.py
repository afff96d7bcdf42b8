"""Builds for a GB10's CPU on another machine, with Debian's g++-aarch64-linux-gnu."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from normkern._jit import BuildError
from normkern._jit.blueprints import Blueprint
from normkern._jit.build import Build
from normkern._jit.toolchain import Nvcc, Toolchain

CROSS_COMPILER = shutil.which("aarch64-linux-gnu-g++")
# torch's stable C interface and the CUDA runtime, whose aarch64 libraries are not at hand.
_PROVIDED_ON_THE_TARGET = re.compile(r"aoti_torch_|torch_|(__)?cuda[A-Z]")


class CrossBuild(Build):
    """Shows that the sources compile and link there. Its library is not one to load."""

    def __init__(self, blueprint: Blueprint, toolchain: Toolchain, folder: Path, log: Path) -> None:
        assert CROSS_COMPILER is not None
        super().__init__(blueprint, replace(toolchain, cxx=(CROSS_COMPILER,)), folder, log)
        self._cuda_includes = _native_includes(toolchain.nvcc)

    def link(self, common: Path | None = None) -> Path:
        library = self.folder / f"{self.blueprint.name}.so"
        inputs = [*self._objects(), *([str(common)] if common else [])]
        self._run([*self._toolchain.cxx, "-shared", *inputs, "-o", library.name])
        unresolved = _symbols(library, "--undefined-only")
        if common:
            unresolved -= _symbols(common, "--defined-only")
        missing = sorted(name for name in unresolved if not _PROVIDED_ON_THE_TARGET.match(name))
        if missing:
            raise BuildError(f"{library.name} for aarch64 lacks {', '.join(missing)}")
        return library

    def _nvcc(self) -> list[str]:
        return [*super()._nvcc(), *self._cuda_includes]


def _symbols(library: Path, selection: str) -> set[str]:
    """Leaves out weak references, and the versioned symbols of the C and C++ libraries."""
    command = ["aarch64-linux-gnu-nm", "--dynamic", selection, str(library)]
    listing = subprocess.check_output(command, text=True)
    return set(re.findall(r" [A-Z] ([^@\s]+)$", listing, re.MULTILINE))


def _native_includes(nvcc: Nvcc) -> list[str]:
    """CUDA's headers serve every CPU, but nvcc seeks them in a folder named after the CPU."""
    command = [str(nvcc.path), "--dryrun", "--preprocess", "--x=cu", os.devnull]
    steps = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    settings = re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", steps, re.MULTILINE)
    return shlex.split(" ".join(settings))
