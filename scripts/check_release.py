"""Stops the release workflow, with the reason, if it would leave a CPU without a binary.

It needs only the standard library, since the workflow runs it before installing anything.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from release import ROOT

CPUS = ("x86_64", "aarch64")


def check_lock() -> None:
    if not (ROOT / "flake.lock").is_file():
        sys.exit(
            "This commit has no flake.lock, so Nix would take the newest kernel-builder, which may "
            "have no CUDA that build.toml allows. Run `nix flake lock`, commit it, and tag again."
        )


def check_offered(names: Sequence[str]) -> None:
    if missing := _cpus_without_variant(names):
        sys.exit(
            f"The kernel-builder in flake.lock has no CUDA variant for {missing} that fits "
            f"`maxver` in build.toml. It offers: {', '.join(names) or 'nothing'}. Lock a revision "
            "that has one, or raise `maxver` once the kernels have been tested with that compiler."
        )


def check_built(folder: Path) -> None:
    variants = [path.parent for path in folder.glob("*/metadata.json")]
    names = [variant.name for variant in variants if any(variant.rglob("*.so"))]
    if missing := _cpus_without_variant(names):
        sys.exit(f"{folder} has no variant with a binary for {missing}. See the build jobs' logs.")


def _cpus_without_variant(names: Sequence[str]) -> str:
    """kernel-builder writes CUDA's version in a name as `cu130` or as `cuda-13.0`."""
    patterns = {cpu: re.compile(rf"-cu(da-)?\d.*-{cpu}-linux$") for cpu in CPUS}
    return " or ".join(cpu for cpu in CPUS if not any(map(patterns[cpu].search, names)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offered", type=json.loads, help="the variants' names, as a JSON list")
    parser.add_argument("--built", type=Path, metavar="DIR", help="the folder of built variants")
    arguments = parser.parse_args()
    check_lock()
    if arguments.offered is not None:
        check_offered(arguments.offered)
    if arguments.built is not None:
        check_built(arguments.built)


if __name__ == "__main__":
    main()
