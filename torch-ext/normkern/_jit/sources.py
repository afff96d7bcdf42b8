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
# The family that holds the code which all the others call.
COMMON = "common"

_TOML_LINE = re.compile(
    r'^\[(?P<table>.+)\]|^(?P<key>[\w-]+) *= *(?P<value>\[[^\]]*\]|".*"|\d+)', re.MULTILINE
)


@dataclass(frozen=True)
class Unit:
    """One file to compile, with the flags that its table in build.toml adds."""

    path: str
    flags: tuple[str, ...]
    is_binding: bool  # A binding file sees torch's headers, and is compiled without nvcc.


@dataclass(frozen=True)
class Sources:
    """A snapshot of the sources, so that what is compiled is what was hashed."""

    files: Mapping[str, bytes]  # By path from the repository's root, build.toml included.
    units: Mapping[str, tuple[Unit, ...]]  # By family, with the common one first.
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
    families = {
        name.removeprefix("kernel."): table
        for name, table in tables.items()
        if name.startswith("kernel.")
    }
    for table in (tables["torch"], *families.values()):
        files.update({path: (root / path).read_bytes() for path in table["src"]})

    units: dict[str, tuple[Unit, ...]] = {COMMON: ()}
    units |= {name: _units(table, is_binding=False) for name, table in families.items()}
    owners = {f"torch-ext/binding/{name}.cpp": name for name in families}
    for unit in _units(tables["torch"], is_binding=True):
        units[owners.get(unit.path, COMMON)] += (unit,)
    return Sources(files, units, f"_normkern_jit_{digest({**files, **package_files()})[:10]}")


def package_files() -> dict[str, bytes]:
    """The package's own files by relative path: the same in a checkout, a wheel and a variant."""
    paths = (*PACKAGE.rglob("*.py"), *PACKAGE.glob("_jit/*.h"))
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


def digest(files: Mapping[str, bytes]) -> str:
    """A hash of the paths and contents of `files`."""
    state = hashlib.sha256()
    for path, content in sorted(files.items()):
        state.update(f"{path} {len(content)}\n".encode() + content)
    return state.hexdigest()


def _units(table: dict[str, Any], *, is_binding: bool) -> tuple[Unit, ...]:
    includes = [f"-I{folder}" for folder in table.get("include", [])]
    flags = {".cu": table.get("cuda-flags", []), ".cpp": table.get("cxx-flags", [])}
    return tuple(
        Unit(path, (*includes, *flags[Path(path).suffix]), is_binding)
        for path in table["src"]
        if Path(path).suffix in flags
    )
