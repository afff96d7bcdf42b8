"""Loads each family's library, and registers its kernels in this version's op namespace."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from .blueprints import Blueprint, family_blueprints
from .libraries import LOG_NAME, ensure_libraries
from .messages import BuildError
from .sources import COMMON, own_sources
from .targets import choose_targets

_lock = threading.Lock()
_loaded: dict[str, Path] = {}


def load_kernels(family: str | None = None) -> dict[str, Path]:
    """Registers the CUDA kernels of `family`, or of all, after compiling them if need be.

    It returns the libraries by family, the common one included. Any thread may call it any number
    of times. It raises `BuildError` on failure.
    """
    families = list(own_sources().units) if family is None else [COMMON, family]
    if any(name not in _loaded for name in families):
        with _lock:
            if missing := [name for name in families if name not in _loaded]:
                _load(missing)
    return {name: _loaded[name] for name in families}


def _load(families: Sequence[str]) -> None:
    if torch.version.cuda is None:
        raise BuildError(
            f"normkern's kernels need a CUDA build of torch, which {torch.__version__} is not. "
            "Install one; for a GB10, that is a build for CUDA 13."
        )
    blueprints = family_blueprints(own_sources(), families, choose_targets())
    libraries = ensure_libraries(blueprints)
    for blueprint in blueprints:
        if blueprint.name not in _loaded:
            _register(_open(blueprint, libraries[blueprint.name]))
            _loaded[blueprint.name] = libraries[blueprint.name]


def _open(blueprint: Blueprint, path: Path) -> ctypes.PyDLL:
    try:
        library = ctypes.PyDLL(str(path))
        # Families get the first common library that the process loaded under this name. That may
        # be another version's copy, from another folder, and its state is the one that counts.
        return library if blueprint.common else ctypes.PyDLL(blueprint.library_name)
    except OSError as error:
        raise BuildError(
            f"normkern could not load its kernels: {error}\n"
            f"The log is {path.with_name(LOG_NAME)}. Delete its folder to build them again; "
            "if that file system forbids running code, set NORMKERN_CACHE to another."
        ) from error


def _register(library: ctypes.PyDLL) -> None:
    register = library.normkern_register  # registration.h defines it.
    register.restype = ctypes.c_char_p
    if error := register(own_sources().namespace.encode()):
        raise BuildError(f"normkern could not register its kernels: {error.decode()}")
