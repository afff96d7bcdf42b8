"""The native sources that build.toml lists, and the op namespace that names this version.

The wheel's build hook runs this file on its own, so it imports only the standard library.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Never resolved: in the Hub's cache every file is a link into one flat folder of blobs.
PACKAGE = Path(__file__).parent.parent
# Where in the package a wheel or a JIT variant keeps build.toml and the files that it lists.
SHIPPED_SOURCES = "_jit/native"

_TOML_LINE = re.compile(
    r'^\[(?P<table>.+)\]|^(?P<key>[\w-]+) *= *(?P<value>\[[^\]]*\]|".*"|\d+)', re.MULTILINE
)


@dataclass(frozen=True)
class Unit:
    """One file to compile, with the flags that its table in build.toml adds."""

    path: str
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Sources:
    """A snapshot of the sources, so that what is compiled is what was hashed."""

    files: Mapping[str, bytes]  # By path from the repository's root, build.toml included.
    kernels: tuple[Unit, ...]
    binding: tuple[Unit, ...]
    namespace: str


@functools.cache
def own_sources() -> Sources:
    """The sources of this copy of the package, as they were when it was imported."""
    shipped = PACKAGE / SHIPPED_SOURCES
    return read_sources(shipped if shipped.is_dir() else PACKAGE.parent.parent)


def read_sources(root: Path) -> Sources:
    """Reads the build.toml in `root` and every file that it lists."""
    files = {"build.toml": (root / "build.toml").read_bytes()}
    tables = parse_manifest(files["build.toml"].decode())
    kernel_tables = [table for name, table in tables.items() if name.startswith("kernel.")]
    for table in (tables["torch"], *kernel_tables):
        files.update({path: (root / path).read_bytes() for path in table["src"]})
    return Sources(
        files=files,
        kernels=_units(kernel_tables),
        binding=_units([tables["torch"]]),
        namespace=f"_normkern_jit_{_digest({**files, **package_files()})[:10]}",
    )


def package_files() -> dict[str, bytes]:
    """The package's own files by relative path: the same in a checkout, a wheel and a variant."""
    paths = (*PACKAGE.rglob("*.py"), PACKAGE / "_jit/registration.h")
    return {path.relative_to(PACKAGE).as_posix(): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def parse_manifest(text: str) -> dict[str, dict[str, Any]]:
    """The strings, integers and lists of build.toml, by table. Python 3.10 has no tomllib."""
    tables: dict[str, dict[str, Any]] = {}
    table: dict[str, Any] = {}
    for line in _TOML_LINE.finditer(re.sub(r"#.*", "", text)):
        if line["table"]:
            table = tables.setdefault(line["table"], {})
        else:
            table[line["key"]] = ast.literal_eval(line["value"])
    return tables


def _units(tables: list[dict[str, Any]]) -> tuple[Unit, ...]:
    units = {}  # By path, because several tables may list one shared file.
    for table in tables:
        includes = [f"-I{folder}" for folder in table.get("include", [])]
        for path in table["src"]:
            if path.endswith((".cu", ".cpp")):
                flags = table.get("cuda-flags" if path.endswith(".cu") else "cxx-flags", [])
                units[path] = Unit(path, (*includes, *flags))
    return tuple(units.values())


def _digest(files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for path, content in sorted(files.items()):
        digest.update(f"{path} {len(content)}\n".encode() + content)
    return digest.hexdigest()
