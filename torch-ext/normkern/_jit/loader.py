"""Gets a library for this machine, from the cache or the compiler, and loads it."""

import functools
import hashlib
import os
import platform
import threading
from pathlib import Path

import torch

from .build import Build
from .cache import cache_folder, get_or_build
from .messages import BuildError
from .sources import Sources, own_sources
from .targets import choose_targets
from .toolchain import find_nvcc

_LOG_NAME = "build.log"
_lock = threading.Lock()


def load_kernels() -> Path:
    """Registers the ops' CUDA kernels, compiling them if need be, and returns their library.

    Any thread may call this any number of times. It raises `BuildError` on failure.
    """
    with _lock:
        return _load_once()


@functools.cache
def _load_once() -> Path:
    if torch.version.cuda is None:
        raise BuildError(
            f"normkern's kernels need a CUDA build of torch, which {torch.__version__} is not. "
            "Install one; for a GB10, that is a build for CUDA 13."
        )
    library = ensure_library(own_sources())
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise BuildError(
            f"normkern could not load its kernels: {error.__cause__ or error}\n"
            f"The log is {library.with_name(_LOG_NAME)}. Delete its folder to build them again; "
            "if that file system forbids running code, set NORMKERN_CACHE to another."
        ) from error
    return library


def ensure_library(sources: Sources) -> Path:
    """The path of a library built from `sources` for this machine."""
    targets = choose_targets()
    nvcc = find_nvcc(targets)
    inputs = (
        sources.namespace,  # A hash of all sources, and so of the flags in build.py too.
        nvcc.version,
        os.environ.get("NVCC_PREPEND_FLAGS"),
        os.environ.get("NVCC_APPEND_FLAGS"),
        str(torch.__version__),
        platform.machine(),  # Unlike machines may share a home folder.
        platform.libc_ver(),
    )
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    entry = cache_folder() / "-".join([*map(str, targets), key])

    def build_in(folder: Path) -> Path:
        build = Build(sources, nvcc, folder, entry / _LOG_NAME)
        build.compile([*sources.kernels, *sources.binding], targets)
        return build.link()

    return get_or_build(entry, build_in)
