"""Builds this machine's prebuilt Hub variant without Nix, and checks that it is portable.

It needs nvcc, g++, a CUDA build of torch and kernel-abi-check, but no GPU.
"""

import argparse
import sys
from pathlib import Path

from kernel_abi_check import ObjectFile
from release import ROOT
from release.prebuilt import build_variant, listed_capabilities


def check_abi(library: Path) -> None:
    binary = ObjectFile(library)
    violations = [*binary.check_manylinux("manylinux_2_28"), *binary.check_python_abi("3.9")]
    if violations:
        listed = "".join(f"\n  {violation}" for violation in violations)
        sys.exit(
            f"{library} runs here, but must not be published. It fails kernel-abi-check:{listed}\n"
            "Set CXX to an older compiler, or define these in scripts/release/manylinux.cpp."
        )
    print(f"{library.stat().st_size / 1e6:.1f} MB; passes manylinux_2_28 and Python 3.9's abi3")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build", help="default: build/")
    parser.add_argument(
        "--arch",
        nargs="+",
        default=listed_capabilities(),
        help="default: those in build.toml, which are %(default)s",
    )
    arguments = parser.parse_args()

    arguments.out.mkdir(parents=True, exist_ok=True)
    variant = build_variant(arguments.arch, log=arguments.out.absolute() / "prebuilt.log")
    folder = variant.write(arguments.out)
    print(folder)
    check_abi(next(folder.glob("*.so")))


if __name__ == "__main__":
    try:
        main()
    except RuntimeError as error:  # The build's errors say what to do.
        sys.exit(str(error))
