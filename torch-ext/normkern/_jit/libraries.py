"""Gets the libraries for this machine from the cache, and builds those that it lacks.

The cache has a folder for each `<machine>/<compiler>/<family>`. Object files are kept beside the
libraries, so an edit recompiles only the files that include what was edited.
"""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from . import cache
from .blueprints import Blueprint, short_hash
from .build import Build
from .messages import BuildError, say
from .pool import compile_in_parallel
from .sources import COMMON, Unit
from .targets import Target
from .toolchain import Nvcc, Toolchain, find_toolchain

LOG_NAME = "build.log"


def ensure_libraries(blueprints: Sequence[Blueprint]) -> dict[str, Path]:
    """The library of each blueprint, by name. The common blueprint must come first."""
    targets = blueprints[0].targets
    machine = cache.cache_folder() / _machine_name(targets)
    try:
        try:
            toolchain = find_toolchain(targets)
        except BuildError:
            # Nothing can be rebuilt here, so what any other compiler made will do.
            found = _find(blueprints, sorted(machine.glob("nvcc-*")))
            if len(found) < len(blueprints):
                raise
            return found
        folder = machine / _compiler_name(toolchain.nvcc)
        found = _find(blueprints, [folder])
        return (
            found if len(found) == len(blueprints) else _build(blueprints, found, toolchain, folder)
        )
    except OSError as error:
        raise BuildError(
            f"normkern could not build its kernels in {machine}: {error}. Set NORMKERN_CACHE to "
            "a writable folder that has free space and allows links and programs."
        ) from error


def _machine_name(targets: Sequence[Target]) -> str:
    # Unlike machines may share a home folder.
    system = short_hash(str(torch.__version__), platform.machine(), platform.libc_ver())
    return "-".join([*map(str, targets), system])


def _compiler_name(nvcc: Nvcc) -> str:
    flags = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    return f"nvcc-{nvcc.version}" + (f"-{short_hash(flags)}" if any(flags) else "")


def _find(blueprints: Sequence[Blueprint], folders: Sequence[Path]) -> dict[str, Path]:
    """The cached libraries of `blueprints`, each from the first of `folders` that has it."""
    found = {}
    for blueprint in blueprints:
        for folder in folders:
            if library := cache.find(folder / blueprint.name, blueprint.library_name):
                found[blueprint.name] = library
                break
    return found


def _build(
    blueprints: Sequence[Blueprint], found: dict[str, Path], toolchain: Toolchain, folder: Path
) -> dict[str, Path]:
    with ExitStack() as locks:
        # Every process locks in the same order, so no two can wait for each other.
        scratch = {
            name: locks.enter_context(cache.scratch_folder(folder / name))
            for name in sorted(
                blueprint.name for blueprint in blueprints if blueprint.name not in found
            )
        }
        libraries = {
            **found,
            **_find(blueprints, [folder]),
        }  # Whoever held a lock may have built it.
        builds = []
        for blueprint in blueprints:
            if blueprint.name not in libraries:
                log = folder / blueprint.name / LOG_NAME
                log.write_text("")
                builds.append(Build(blueprint, toolchain, scratch[blueprint.name], log))
        if builds:
            start = time.monotonic()
            seconds = _compile_missing_objects(builds, folder)
            for build in builds:
                name, library_name = build.blueprint.name, build.blueprint.library_name
                library = build.link(libraries[COMMON] if build.blueprint.common else None)
                libraries[name] = cache.store(folder / name, library_name, library)
            say(
                f"built {', '.join(build.blueprint.name for build in builds)} in "
                f"{time.monotonic() - start:.0f} s ({seconds:.0f} CPU s), cached in {folder}"
            )
        return libraries


def _compile_missing_objects(builds: Sequence[Build], folder: Path) -> float:
    """Gives each build all its object files, and returns the CPU seconds that this took."""

    def keep(build: Build, unit: Unit) -> None:
        file = build.object_file(unit)
        name = build.blueprint.object_name(unit)
        file.symlink_to(cache.store(folder / build.blueprint.name, name, file))

    missing = []
    for build in builds:
        for unit in build.blueprint.units:
            if cached := cache.find(
                folder / build.blueprint.name, build.blueprint.object_name(unit)
            ):
                build.object_file(unit).symlink_to(cached)
            else:
                missing.append((build, unit))
    return sum(compile_in_parallel(missing, when_compiled=keep).values())
