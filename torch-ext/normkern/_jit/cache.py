"""Keeps compiled files on disk, for any number of processes to share."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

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
        # Another user could have made a folder of this name, and we run the code found in it.
        info = folder.lstat()
        if stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077:
            return folder
    raise BuildError(
        "normkern found no private, writable folder for its compiled kernels. "
        "Set NORMKERN_CACHE to one."
    )


def find(folder: Path, name: str) -> Path | None:
    """The undamaged file that `store` put into `folder` under `name`, if there is one."""
    stem, suffix = os.path.splitext(name)
    candidates = sorted(folder.glob(f"{stem}-*{suffix}"))
    return next((path for path in candidates if path.name == _with_checksum(name, path)), None)


def store(folder: Path, name: str, file: Path) -> Path:
    """Moves `file` into `folder` in one step, so that no reader sees a part of it."""
    return file.replace(folder / _with_checksum(name, file))


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Waits until no other process builds in `folder`, and gives an empty folder inside it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock, contextlib.ExitStack() as cleanup:
        if _acquire(lock, folder):
            # Closing the file would not release the lock if the process has forked meanwhile.
            cleanup.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            for abandoned in folder.glob("scratch-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        # A new name each time, since the compilers of a killed build may still be writing.
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=folder) as scratch:
            yield Path(scratch)


def _acquire(lock: IO[str], folder: Path) -> bool:
    """Takes a lock that the system releases when its holder dies. False if there are no locks."""
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process to compile the kernels in {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError as error:
        # The lock only saves work: `store` is safe for several builders at once.
        say(f"cannot lock {folder} ({error.strerror}), so other processes may repeat this build")
        return False
    return True


def _with_checksum(name: str, file: Path) -> str:
    # Loading a truncated library would kill the process, so a file's name vouches for its contents.
    stem, suffix = os.path.splitext(name)
    return f"{stem}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}{suffix}"
