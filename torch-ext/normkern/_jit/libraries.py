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
from .build import Build
from .messages import BuildError, say
from .pool import compile_in_parallel
from .recipes import Recipe, short_hash
from .sources import COMMON, Unit
from .targets import Target
from .toolchain import Nvcc, Toolchain, find_toolchain

LOG_NAME = "build.log"


def ensure_libraries(recipes: Sequence[Recipe]) -> dict[str, Path]:
    """The library of each recipe, by name. The common recipe must come first."""
    targets = recipes[0].targets
    machine = cache.cache_folder() / _machine_name(targets)
    try:
        try:
            toolchain = find_toolchain(targets)
        except BuildError:
            # Nothing can be rebuilt here, so what any other compiler made will do.
            found = _find(recipes, sorted(machine.glob("nvcc-*")))
            if len(found) < len(recipes):
                raise
            return found
        folder = machine / _compiler_name(toolchain.nvcc)
        found = _find(recipes, [folder])
        return found if len(found) == len(recipes) else _build(recipes, found, toolchain, folder)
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


def _find(recipes: Sequence[Recipe], folders: Sequence[Path]) -> dict[str, Path]:
    """The cached libraries of `recipes`, each from the first of `folders` that has it."""
    found = {}
    for recipe in recipes:
        for folder in folders:
            if library := cache.find(folder / recipe.name, recipe.library_name):
                found[recipe.name] = library
                break
    return found


def _build(
    recipes: Sequence[Recipe], found: dict[str, Path], toolchain: Toolchain, folder: Path
) -> dict[str, Path]:
    with ExitStack() as locks:
        # Every process locks in the same order, so no two can wait for each other.
        scratch = {
            name: locks.enter_context(cache.scratch_folder(folder / name))
            for name in sorted(recipe.name for recipe in recipes if recipe.name not in found)
        }
        libraries = {**found, **_find(recipes, [folder])}  # Whoever held a lock may have built it.
        builds = []
        for recipe in recipes:
            if recipe.name not in libraries:
                log = folder / recipe.name / LOG_NAME
                log.write_text("")
                builds.append(Build(recipe, toolchain, scratch[recipe.name], log))
        if builds:
            start = time.monotonic()
            seconds = _compile_missing_objects(builds, folder)
            for build in builds:
                name, library_name = build.recipe.name, build.recipe.library_name
                library = build.link(libraries[COMMON] if build.recipe.common else None)
                libraries[name] = cache.store(folder / name, library_name, library)
            say(
                f"built {', '.join(build.recipe.name for build in builds)} in "
                f"{time.monotonic() - start:.0f} s ({seconds:.0f} CPU s), cached in {folder}"
            )
        return libraries


def _compile_missing_objects(builds: Sequence[Build], folder: Path) -> float:
    """Gives each build all its object files, and returns the CPU seconds that this took."""

    def keep(build: Build, unit: Unit) -> None:
        file = build.object_file(unit)
        name = build.recipe.object_name(unit)
        file.symlink_to(cache.store(folder / build.recipe.name, name, file))

    missing = []
    for build in builds:
        for unit in build.recipe.units:
            if cached := cache.find(folder / build.recipe.name, build.recipe.object_name(unit)):
                build.object_file(unit).symlink_to(cached)
            else:
                missing.append((build, unit))
    return sum(compile_in_parallel(missing, when_compiled=keep).values())
