"""Runs the compilers and the linker, with kernel-builder's flags."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from .jobs import job_count
from .messages import BuildError, say
from .sources import PACKAGE, Sources, Unit, write_files
from .targets import Target
from .toolchain import Nvcc, find_cxx

_TORCH = Path(torch.__file__).parent
_STABLE_ABI_2_10 = "0x020a000000000000"
_COMMON_FLAGS = ("-O3", "-DNDEBUG", "-DCUDA_KERNEL", "-DUSE_CUDA")
# Hidden symbols keep two versions in one process from sharing their static variables.
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden")
_QUOTED_LINES = 30  # Of a failed command's output; the log has all of it.


class Build:
    """One build in an empty `folder`, which writes every command and its output to `log`.

    It compiles a copy of the listed sources. As under Nix, a header that build.toml omits is then
    an error, rather than an input that the cache does not know about.
    """

    def __init__(self, sources: Sources, nvcc: Nvcc, folder: Path, log: Path) -> None:
        self._sources = sources
        self._nvcc = nvcc
        self._cxx = find_cxx()
        self._folder = folder
        self._log = log
        registration = (PACKAGE / "_jit/registration.h").read_bytes()
        write_files(folder, {**sources.files, "torch-ext/registration.h": registration})
        log.write_text("")

    def compile(
        self, units: Sequence[Unit], targets: Sequence[Target], *, jobs: int | None = None
    ) -> float:
        """Compiles `units` in parallel and returns the CPU seconds that they took."""
        jobs = min(jobs or job_count(), len(units))
        say(f"compiling {len(units)} files for {', '.join(map(str, targets))}, {jobs} at a time")
        pool = ThreadPoolExecutor(jobs)
        try:
            running = {pool.submit(self._run, self._command(u, targets)): u for u in units}
            for done, job in enumerate(as_completed(running), start=1):
                say(f"[{done}/{len(units)}] {running[job].path} ({job.result():.1f} CPU s)")
            return sum(job.result() for job in running)
        finally:
            pool.shutdown(cancel_futures=True)

    def link(self, *, shared_runtime: bool = False) -> Path:
        """Links the kernels and the binding, which must all have been compiled."""
        library = "normkern.so"
        objects = [f"{unit.path}.o" for unit in (*self._sources.kernels, *self._sources.binding)]
        # NVIDIA's pip packages keep the runtime in lib, but their nvcc looks only in lib64.
        folders = [f"-L{_TORCH / 'lib'}", f"-L{self._nvcc.path.parent.parent / 'lib'}"]
        libraries = ["-ltorch_cpu", "-ltorch_cuda"]
        if shared_runtime:  # By its full name, since pip's packages have no libcudart.so.
            libraries += ["--cudart=none", f"-l:libcudart.so.{self._nvcc.version.split('.')[0]}"]
        else:  # A private one: torch's may be older than this nvcc's output needs.
            libraries += ["--cudart=static"]
        flags = ["-shared", "--no-device-link", "-Xlinker=--no-undefined"]
        self._run([*self._nvcc_call(), *flags, *objects, *folders, *libraries, "-o", library])
        return self._folder / library

    def _command(self, unit: Unit, targets: Sequence[Target]) -> list[str]:
        is_binding = unit in self._sources.binding
        compiler = self._binding_compiler() if is_binding else self._kernel_compiler(targets)
        return [*compiler, *_COMMON_FLAGS, *unit.flags, "-c", unit.path, "-o", f"{unit.path}.o"]

    def _kernel_compiler(self, targets: Sequence[Target]) -> list[str]:
        return [
            *self._nvcc_call(),
            "-std=c++17",
            "--expt-relaxed-constexpr",
            "--expt-extended-lambda",
            "--forward-unknown-to-host-compiler",
            *_HOST_FLAGS,
            *(target.nvcc_flag() for target in targets),
        ]

    def _binding_compiler(self) -> list[str]:
        return [
            self._cxx,
            # The standard that torch's headers ask for. Its version compares as a version.
            "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17",
            *_HOST_FLAGS,
            f"-isystem{_TORCH / 'include'}",
            f"-DTORCH_TARGET_VERSION={_STABLE_ABI_2_10}",
            f"-DTORCH_EXTENSION_NAME={self._sources.namespace}",
        ]

    def _nvcc_call(self) -> list[str]:
        return [str(self._nvcc.path), f"--compiler-bindir={self._cxx}"]

    def _run(self, command: list[str]) -> float:
        """Runs `command` and returns the CPU seconds of it and its children."""
        with subprocess.Popen(
            command,
            cwd=self._folder,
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
        if process.returncode:
            quote = "\n".join(output.decode(errors="replace").splitlines()[:_QUOTED_LINES])
            raise BuildError(
                f"normkern could not build {command[-1]} (exit status {process.returncode}):\n"
                f"{quote}\n"
                f"The log is {self._log}. This used nvcc {self._nvcc.version} and {self._cxx}; "
                "CUDA_HOME and CXX choose others. If a compiler was killed for lack of memory, "
                "set NORMKERN_JOBS=1."
            )
        return usage.ru_utime + usage.ru_stime
