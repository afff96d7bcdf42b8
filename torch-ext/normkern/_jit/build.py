"""Runs the compilers and the linker for one library."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from .blueprints import Blueprint
from .flags import CUDA_LINK, LINK_FLAGS, STATIC_RUNTIME, TORCH_LINK, compile_flags
from .includes import files_read_by
from .messages import BuildError
from .sources import Unit, write_files
from .toolchain import Toolchain

_TORCH = Path(torch.__file__).parent
_CXX_SCRIPT = "external/c++"
_COMMON_LINK = "external/common.so"
_QUOTED_LINES = 30  # Of a failed command's output; the log has all of it.


class Build:
    """The build of `blueprint` in an empty `folder`. Every command and its output go to `log`.

    It compiles a copy of the files that the cache's keys cover. As under Nix, a header that
    build.toml omits is then an error, rather than an input that the cache does not know about.
    """

    def __init__(self, blueprint: Blueprint, toolchain: Toolchain, folder: Path, log: Path) -> None:
        self.blueprint = blueprint
        self.folder = folder
        self._toolchain = toolchain
        self._log = log
        for unit in blueprint.units:
            write_files(folder, files_read_by(unit, blueprint.files))
        self._link_external_tools()

    def object_file(self, unit: Unit) -> Path:
        """Where `compile` writes and `link` reads."""
        return self.folder / _object_path(unit)

    def compile(self, unit: Unit) -> float:
        """Returns the CPU seconds that it took. Several threads may call this at once."""
        compiler = [_CXX_SCRIPT] if unit.is_binding else self._nvcc()
        flags = compile_flags(unit, self.blueprint.targets)
        return self._run([*compiler, *flags, "-c", unit.path, "-o", _object_path(unit)])[1]

    def link(self, common: Path | None = None) -> Path:
        """Links a library for the loader: a family's against `common`, or else the common one."""
        if common:
            (self.folder / _COMMON_LINK).symlink_to(common)
            return self.link_with([_COMMON_LINK, STATIC_RUNTIME])
        # A family asks for this name rather than for a path, so a cache can be moved.
        soname = f"-Xlinker=-soname={self.blueprint.library_name}"
        return self.link_with([soname, self._hide_inline_variables(), STATIC_RUNTIME])

    def link_with(self, flags: Sequence[str]) -> Path:
        library = f"{self.blueprint.name}.so"
        self._run([*self._nvcc(), *self._objects(), *flags, *LINK_FLAGS, "-o", library])
        return self.folder / library

    def _hide_inline_variables(self) -> str:
        """Returns the linker's flag for it.

        g++ marks these symbols as unique in the process, so if the common library exported them,
        a second version would use the first one's values.
        """
        symbols, _ = self._run(["nm", "--portability", "--defined-only", *self._objects()])
        unique = re.findall(r"^(\S+) u ", symbols, re.MULTILINE)
        hidden = f"local: {'; '.join(unique)};" if unique else ""
        (self.folder / "exports.map").write_text(f"{{ global: *; {hidden} }};\n")
        return "-Xlinker=--version-script=exports.map"

    def _link_external_tools(self) -> None:
        """Gives torch, CUDA and the C++ compiler plain names inside the build folder.

        nvcc splits its arguments at commas, passes them through a shell, and takes only a single
        program as its host compiler.
        """
        script = self.folder / _CXX_SCRIPT
        script.parent.mkdir()
        script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(self._toolchain.cxx)} "$@"\n'))
        script.chmod(0o755)
        if not os.access(script, os.X_OK):
            raise OSError(f"the file system of {self.folder} does not let programs run")
        (self.folder / TORCH_LINK).symlink_to(_TORCH.absolute())
        (self.folder / CUDA_LINK).symlink_to(self._toolchain.nvcc.path.parent.parent)

    def _objects(self) -> list[str]:
        return [_object_path(unit) for unit in self.blueprint.units]

    def _nvcc(self) -> list[str]:
        return [str(self._toolchain.nvcc.path), f"--compiler-bindir={_CXX_SCRIPT}"]

    def _run(self, command: list[str]) -> tuple[str, float]:
        """Returns the output of `command`, and the CPU seconds of it and its children."""
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env={**os.environ, "TMPDIR": "."},  # So that a killed compiler litters only here.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        with self._log.open("ab") as log:
            log.write(os.fsencode(f"$ {shlex.join(command)}\n") + output)
        text = output.decode(errors="replace")
        if process.returncode:
            quote = "\n".join(text.splitlines()[:_QUOTED_LINES])
            raise BuildError(
                f"normkern could not build {command[-1]} (exit status {process.returncode}):\n"
                f"{quote}\n"
                f"The log is {self._log}. This used nvcc {self._toolchain.nvcc.version} and "
                f"{shlex.join(self._toolchain.cxx)}; CUDA_HOME and CXX choose others. If a "
                "compiler was killed for lack of memory, set NORMKERN_JOBS=1."
            )
        return text, usage.ru_utime + usage.ru_stime


def _object_path(unit: Unit) -> str:
    return f"{unit.path}.o"
