"""Finds the compilers."""

from __future__ import annotations

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .messages import BuildError
from .targets import Target


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str  # Such as "13.0.88".


@dataclass(frozen=True)
class Toolchain:
    nvcc: Nvcc
    cxx: tuple[str, ...]  # A command, such as ("/usr/bin/ccache", "g++").


def find_toolchain(targets: Sequence[Target]) -> Toolchain:
    return Toolchain(find_nvcc(targets), _find_cxx())


def find_nvcc(targets: Sequence[Target]) -> Nvcc:
    """The first nvcc that can compile for `targets` and whose output the driver can run."""
    rejected = ""
    for path in _nvcc_candidates():
        try:
            return _inspect(path, targets)
        except BuildError as reason:
            rejected += f"\n  {path} {reason}"
    raise BuildError(
        f"normkern compiles its kernels for {', '.join(map(str, targets))} on first use, and "
        f"found no suitable nvcc in CUDA_HOME, PATH, /usr/local/cuda or pip's packages.{rejected}\n"
        f"Install the CUDA toolkit that torch was built with ({torch.version.cuda}; a GB10 needs "
        "12.9 or later) and set CUDA_HOME to it. With CUDA 13, installing normkern with its `jit` "
        "extra does the same."
    )


def _find_cxx() -> tuple[str, ...]:
    """CXX as a path, which may hold spaces, or else as a command with arguments."""
    setting = os.environ.get("CXX", "").strip() or "c++"
    try:
        program, *arguments = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError:  # An unclosed quote: it was meant as a path.
        program, arguments = setting, []
    path = shutil.which(program)
    if path is None:
        raise BuildError(
            f"normkern compiles its kernels on first use, and found no C++ compiler {setting!r}. "
            "Install g++, or set CXX to a compiler."
        )
    return (os.path.abspath(path), *arguments)


def _nvcc_candidates() -> list[Path]:
    home = os.environ.get("CUDA_HOME")
    paths = [
        home and f"{home}/bin/nvcc",
        shutil.which("nvcc"),
        "/usr/local/cuda/bin/nvcc",
        *(path for folder in sys.path for path in Path(folder).glob("nvidia/cu[0-9]*/bin/nvcc")),
    ]
    return list(dict.fromkeys(Path(p).absolute() for p in paths if p and os.path.isfile(p)))


def _inspect(path: Path, targets: Sequence[Target]) -> Nvcc:
    """Describes the nvcc at `path`, or raises the reason why it will not do."""
    version = re.search(r"V((\d+)\.\d+\.\d+)", _ask(path, "--version"))
    if not version:
        raise BuildError("reports no version")
    known = _ask(path, "--list-gpu-arch").split()
    for target in targets:
        if f"compute_{target.capability}" not in known:
            raise BuildError(f"is version {version[1]}, which does not know {target}")
    driver = _driver_major()
    if driver is not None and int(version[2]) > driver:
        raise BuildError(f"is version {version[1]}, but the driver runs only CUDA {driver}")
    return Nvcc(path, version[1])


def _ask(nvcc: Path, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"does not run: {error}") from error


def _driver_major() -> int | None:
    """The newest CUDA major version that the driver supports, if there is a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value // 1000
