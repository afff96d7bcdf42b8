"""Compiles every kernel for Turing, Hopper and GB10, with nvcc and a CUDA torch but no GPU.

It fails if the library does not link, or if the hardware FP4 conversion is not in exactly the
Blackwell builds. An architecture over its budget of CPU time is only reported, since that depends
on the machine. The GB10's build is for aarch64, and is linked too, if Debian's cross compiler is
installed.
"""

import argparse
import platform
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent / "torch-ext"))

from aarch64 import CROSS_COMPILER, CrossBuild

from normkern._jit import BuildError
from normkern._jit.build import Build
from normkern._jit.sources import Sources, Unit, own_sources
from normkern._jit.targets import Target
from normkern._jit.toolchain import find_nvcc

BUDGET_SECONDS = 300
GB10 = "sm_121a"
TARGETS = ("sm_75", "sm_90", GB10)
# Datacentre Blackwell differs only in which macros reveal FP4, and one file shows that.
SPOT_CHECK_TARGET = "sm_100a"
SPOT_CHECK_FILE = "quantize/quantize.cu"
FP4_CONVERSION = re.compile(r"\bcvt\.[\w.]*\.e2m1x2\.")


def keeping_ptx(unit: Unit) -> Unit:
    return replace(unit, flags=(*unit.flags, "--keep", f"--keep-dir={Path(unit.path).parent}"))


def check(
    sources: Sources, kernels: Sequence[Unit], target: Target, log: Path, *, link: bool = False
) -> bool:
    """Compiles `kernels` for `target`, prints the findings and returns whether FP4 is right."""
    cross = str(target) == GB10 and CROSS_COMPILER is not None
    cpu = "aarch64" if cross else platform.machine()
    with tempfile.TemporaryDirectory() as scratch:
        build = (CrossBuild if cross else Build)(sources, find_nvcc([target]), Path(scratch), log)
        seconds = build.compile([keeping_ptx(unit) for unit in kernels], [target])
        has_fp4 = any(FP4_CONVERSION.search(p.read_text()) for p in Path(scratch).rglob("*.ptx"))
        right_fp4 = has_fp4 == (target.suffix == "a")
        findings = ["OVER BUDGET"] if seconds > BUDGET_SECONDS else []
        if not right_fp4:
            findings.append("WRONG FP4 CONVERSION")
        print(
            f"{target} on {cpu}: {len(kernels)} of {len(sources.kernels)} files, "
            f"{seconds:.0f} of {BUDGET_SECONDS} CPU s, "
            f"FP4 in {'hardware' if has_fp4 else 'software'}: {', '.join(findings) or 'ok'}",
            flush=True,
        )
        if link or cross:
            seconds = build.compile(sources.binding, [target])
            megabytes = build.link().stat().st_size / 1e6
            print(f"binding: {seconds:.0f} CPU s, linked into {megabytes:.1f} MB", flush=True)
    return right_fp4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(TARGETS)}")
    chosen = parser.parse_args().targets

    sources = own_sources()
    log = Path("build/compile_all.log").absolute()
    log.parent.mkdir(exist_ok=True)
    passed = [
        check(sources, sources.kernels, target, log, link=index == 0)
        for index, target in enumerate([Target.parse(name) for name in chosen or TARGETS])
    ]
    if not chosen:
        spot = {unit.path: unit for unit in sources.kernels}[SPOT_CHECK_FILE]
        passed.append(check(sources, [spot], Target.parse(SPOT_CHECK_TARGET), log))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BuildError as error:
        sys.exit(str(error))
