"""Assembles the Hub variants that compile on first use: torch-cuda, and torch-cpu for CPU torch."""

import argparse
from pathlib import Path

from release import ROOT
from release.variant import jit_variants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build", help="default: build/")
    out = parser.parse_args().out
    for variant in jit_variants():
        print(variant.write(out))


if __name__ == "__main__":
    main()
