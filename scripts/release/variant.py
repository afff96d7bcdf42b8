"""A Hub variant: one folder under build/, with a metadata.json that lists its files' hashes."""

from __future__ import annotations

import base64
import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normkern._jit.sources import (
    SHIPPED_SOURCES,
    own_sources,
    package_files,
    parse_manifest,
    write_files,
)

from .symbols import SYMBOLS, render_symbols

METADATA = "metadata.json"
_UNHASHED = (METADATA, f"{METADATA}.sigstore")


@dataclass(frozen=True)
class Variant:
    name: str
    files: Mapping[str, bytes]  # By path within the folder.

    @classmethod
    def create(
        cls, name: str, identifier: str, backend: Mapping[str, Any], files: Mapping[str, bytes]
    ) -> Variant:
        """Adds symbols and metadata to `files`, which the client imports as `identifier`."""
        files = {**files, SYMBOLS: render_symbols(identifier)}
        general = manifest()["general"]
        metadata = {
            "name": general["name"],
            "id": identifier,
            "version": general["version"],
            "license": general["license"],
            "python-depends": [],
            "backend": backend,
            "digest": {"algorithm": "sha256", "files": _hashes(files)},
        }
        return cls(name, {**files, METADATA: json.dumps(metadata, indent=2).encode() + b"\n"})

    @classmethod
    def read(cls, folder: Path) -> Variant:
        paths = (p for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc")
        return cls(folder.name, {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths})

    def write(self, parent: Path) -> Path:
        folder = parent / self.name
        if folder.exists():
            shutil.rmtree(folder)
        write_files(folder, self.files)
        return folder

    @property
    def metadata(self) -> dict[str, Any]:
        return json.loads(self.files[METADATA])

    def altered_files(self) -> list[str]:
        """The files that were added, removed or changed since the digest, if any, was made."""
        actual = _hashes(self.files)
        listed = (self.metadata.get("digest") or {}).get("files", actual)
        return sorted(path for path in {*actual, *listed} if actual.get(path) != listed.get(path))


def jit_variants() -> list[Variant]:
    """The checkout as variants that compile on first use. A CPU-only torch picks the second."""
    sources = own_sources()
    native = {f"{SHIPPED_SOURCES}/{path}": content for path, content in sources.files.items()}
    files = {**package_files(), **native}
    # The backend lists no `archs`, so that no GPU is turned away.
    return [
        Variant.create(f"torch-{kind}", f"{sources.namespace}_{kind}", {"type": kind}, files)
        for kind in ("cuda", "cpu")
    ]


def manifest() -> dict[str, dict[str, Any]]:
    """The tables of build.toml."""
    return parse_manifest(own_sources().files["build.toml"].decode())


def source_hash() -> str:
    """The hash of the checkout's Python and native sources, which our variants' ids contain."""
    return own_sources().namespace.rpartition("_")[2]


def _hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {
        path: base64.b64encode(hashlib.sha256(content).digest()).decode()
        for path, content in sorted(files.items())
        if path not in _UNHASHED
    }
