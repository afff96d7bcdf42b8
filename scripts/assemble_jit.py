"""Assembles the Hub variants that compile on first use: torch-cuda, and torch-cpu for CPU torch."""

import argparse
import base64
import hashlib
import json
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent / "torch-ext"))

from normkern._jit.sources import (
    PACKAGE,
    SHIPPED_SOURCES,
    Sources,
    own_sources,
    package_files,
    parse_manifest,
    write_files,
)


def metadata(sources: Sources, backend: str, files: dict[str, bytes]) -> bytes:
    general = parse_manifest(sources.files["build.toml"].decode())["general"]
    hashes = {
        path: base64.b64encode(hashlib.sha256(content).digest()).decode()
        for path, content in sorted(files.items())
    }
    fields = {
        "name": general["name"],
        "id": f"{sources.namespace}_{backend}",
        "version": general["version"],
        "license": general["license"],
        "python-depends": [],
        "backend": {"type": backend},  # Without `archs`, so that no GPU is turned away.
        "digest": {"algorithm": "sha256", "files": hashes},
    }
    return json.dumps(fields, indent=2).encode() + b"\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=PACKAGE.parent.parent / "build", help="default: build/"
    )
    out = parser.parse_args().out

    sources = own_sources()
    native = {f"{SHIPPED_SOURCES}/{path}": content for path, content in sources.files.items()}
    files = {**package_files(), **native}
    for backend in ("cuda", "cpu"):
        variant = out / f"torch-{backend}"
        if variant.exists():
            shutil.rmtree(variant)
        write_files(variant, {**files, "metadata.json": metadata(sources, backend, files)})
        print(variant)


if __name__ == "__main__":
    main()
