"""Keeps built libraries on disk, for any number of processes to share."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .messages import BuildError, say


def cache_folder() -> Path:
    """NORMKERN_CACHE; else the user's cache folder; else a private one among temporary files."""
    chosen = os.environ.get("NORMKERN_CACHE")
    if chosen:
        return Path(os.path.expanduser(chosen)).absolute()
    with contextlib.suppress(OSError, RuntimeError):  # The latter if there is no home at all.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normkern"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder.absolute()
    with contextlib.suppress(OSError):
        folder = Path(tempfile.gettempdir()) / f"normkern-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        # We run the code found here, and anyone could have made a folder of this name.
        info = folder.lstat()
        if stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077:
            return folder
    raise BuildError(
        "normkern found no private, writable folder for its compiled kernels. "
        "Set NORMKERN_CACHE to one."
    )


def get_or_build(entry: Path, build: Callable[[Path], Path]) -> Path:
    """The library in the folder `entry`. If it has none, `build` makes one in an empty folder."""
    try:
        return _whole_library(entry) or _build_once(entry, build)
    except OSError as error:
        raise BuildError(
            f"normkern could not build its kernels in {entry}: {error}. "
            "Set NORMKERN_CACHE to a writable folder with free space."
        ) from error


def _build_once(entry: Path, build: Callable[[Path], Path]) -> Path:
    entry.mkdir(parents=True, exist_ok=True)
    with _locked(entry / "lock"):
        library = _whole_library(entry)  # Whoever held the lock may have built it.
        if library is None:
            for abandoned in entry.glob("scratch-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            # A new name each time, since the compilers of a killed build may still be writing.
            with tempfile.TemporaryDirectory(prefix="scratch-", dir=entry) as scratch:
                built = build(Path(scratch))
                library = built.replace(entry / _checksum_name(built))
            say(f"the kernels are cached in {entry}")
        return library


def _whole_library(entry: Path) -> Path | None:
    # Loading a truncated library would kill the process, so each is named by its checksum.
    return next((path for path in entry.glob("*.so") if path.name == _checksum_name(path)), None)


def _checksum_name(library: Path) -> str:
    return f"{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """An exclusive lock that the system releases when its holder dies."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process to compile the kernels in {path.parent}")
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing the file is not enough if the process has forked in the meantime.
            fcntl.flock(file, fcntl.LOCK_UN)
