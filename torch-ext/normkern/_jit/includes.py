"""Finds the headers that a source file includes, without a compiler."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping

from .sources import Unit

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def files_read_by(unit: Unit, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those of `files` that compiling `unit` may read. Every branch of an #if counts."""
    folders = [flag.removeprefix("-I") for flag in unit.flags if flag.startswith("-I")]
    forced = [path for flag, path in zip(unit.flags, unit.flags[1:]) if flag == "-include"]
    found: dict[str, bytes] = {}
    pending = [unit.path, *forced]
    while pending:
        path = posixpath.normpath(pending.pop())
        if path in files and path not in found:
            found[path] = files[path]
            pending += [
                posixpath.join(folder, name.decode())
                for name in _INCLUDE.findall(files[path])
                for folder in (posixpath.dirname(path), *folders)
            ]
    return found
