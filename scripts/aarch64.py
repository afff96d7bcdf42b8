"""Builds for a GB10's CPU on another machine, with Debian's g++-aarch64-linux-gnu."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from normkern._jit import BuildError
from normkern._jit.build import Build
from normkern._jit.sources import Sources
from normkern._jit.targets import Target
from normkern._jit.toolchain import Nvcc

CROSS_COMPILER = shutil.which("aarch64-linux-gnu-g++")
# torch's stable C interface and the CUDA runtime, whose aarch64 libraries are not at hand.
_PROVIDED_ON_THE_TARGET = re.compile(r"aoti_torch_|torch_|(__)?cuda[A-Z]")


class CrossBuild(Build):
    """Shows that the sources compile and link there. Its library is not one to load."""

    def __init__(self, sources: Sources, nvcc: Nvcc, folder: Path, log: Path) -> None:
        super().__init__(sources, nvcc, folder, log)
        assert CROSS_COMPILER is not None
        self._cxx = CROSS_COMPILER
        self._cuda_includes = _native_includes(nvcc)

    def link(self, *, shared_runtime: bool = False) -> Path:
        library = self._folder / "normkern.so"
        objects = [f"{unit.path}.o" for unit in (*self._sources.kernels, *self._sources.binding)]
        self._run([self._cxx, "-shared", *objects, "-o", library.name])
        # The linker gave a version to every symbol that it found in the C and C++ libraries.
        listing = subprocess.check_output(["aarch64-linux-gnu-nm", "-Du", library], text=True)
        undefined = re.findall(r" U ([^@\s]+)$", listing, re.MULTILINE)
        missing = [name for name in undefined if not _PROVIDED_ON_THE_TARGET.match(name)]
        if missing:
            raise BuildError(f"the aarch64 library lacks {', '.join(missing)}")
        return library

    def _kernel_compiler(self, targets: Sequence[Target]) -> list[str]:
        return [*super()._kernel_compiler(targets), *self._cuda_includes]


def _native_includes(nvcc: Nvcc) -> list[str]:
    """CUDA's headers serve every CPU, but nvcc seeks them in a folder named after the CPU."""
    command = [str(nvcc.path), "--dryrun", "--preprocess", "--x=cu", os.devnull]
    steps = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    settings = re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", steps, re.MULTILINE)
    return shlex.split(" ".join(settings))
