"""Builds every family for Turing, Hopper and GB10, with nvcc and a CUDA torch but no GPU.

It prints each family's CPU time. It fails if a library does not link, if nvcc has confused address
spaces, if a GB10's kernel spills registers, or if the hardware FP4 conversion is not in exactly the
Blackwell builds. A family over its budget is only reported, since that depends on the machine.

With Debian's cross compiler, the GB10's build is for aarch64.
"""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent / "torch-ext"))

from aarch64 import CROSS_COMPILER, CrossBuild

from normkern._jit import BuildError
from normkern._jit.blueprints import Blueprint, family_blueprints, with_flags
from normkern._jit.build import Build
from normkern._jit.pool import compile_in_parallel
from normkern._jit.sources import COMMON, Unit, own_sources
from normkern._jit.targets import Target
from normkern._jit.toolchain import find_toolchain

# CPU seconds for the first call on an empty cache, which builds one family and the common library.
FIRST_CALL_BUDGET = 120
GB10 = "sm_121a"
TARGETS = ("sm_75", "sm_90", GB10)
# Datacentre Blackwell differs only in which macros reveal FP4, and one file shows that.
SPOT_CHECK_TARGET = "sm_100a"
SPOT_CHECK_FILE = "quantize/quantize.cu"
FP4_CONVERSION = re.compile(r"\bcvt\.[\w.]*\.e2m1x2\.")
SPILL = re.compile(r"spilled to local memory in function '(\w+)', (\d+) bytes")


def build_everything(target: Target, log: Path) -> bool:
    """Compiles and links as the loader does, and returns whether the checks pass."""
    cross = str(target) == GB10 and CROSS_COMPILER is not None
    toolchain = find_toolchain([target])
    with tempfile.TemporaryDirectory() as scratch:
        builds = [
            (CrossBuild if cross else Build)(
                blueprint, toolchain, Path(scratch, blueprint.name), log
            )
            for blueprint in blueprints_for(target)
        ]
        seconds = compile_in_parallel([(b, unit) for b in builds for unit in b.blueprint.units])
        common = builds[0].link()
        libraries = {COMMON: common, **{b.blueprint.name: b.link(common) for b in builds[1:]}}
        cpu = "aarch64" if cross else platform.machine()
        print(f"{target} on {cpu}: {sum(seconds.values()):.0f} CPU s")
        print_families(seconds, libraries)
        spills_nothing = str(target) != GB10 or check_spills(log)
        return all([check_fp4(builds, target), check_address_spaces(builds), spills_nothing])


def spot_check(target: Target, log: Path) -> bool:
    """Compiles one file, and returns whether FP4 is right."""
    ((blueprint, unit),) = [
        (blueprint, unit)
        for blueprint in blueprints_for(target)
        for unit in blueprint.units
        if unit.path == SPOT_CHECK_FILE
    ]
    with tempfile.TemporaryDirectory() as scratch:
        build = Build(blueprint, find_toolchain([target]), Path(scratch), log)
        print(f"{target}, {unit.path} alone: {build.compile(unit):.0f} CPU s")
        return check_fp4([build], target)


def blueprints_for(target: Target) -> list[Blueprint]:
    sources = own_sources()
    blueprints = family_blueprints(sources, list(sources.units), [target])
    return [
        replace(blueprint, units=tuple(inspected(unit, target) for unit in blueprint.units))
        for blueprint in blueprints
    ]


def inspected(unit: Unit, target: Target) -> Unit:
    """Has nvcc leave what the checks read: its PTX, and for a GB10 a warning for each spill."""
    if unit.is_binding:
        return unit
    warnings = ["-Xptxas=--warn-on-spills"] if str(target) == GB10 else []
    return with_flags(unit, "--keep", f"--keep-dir={Path(unit.path).parent}", *warnings)


def print_families(seconds: dict[str, float], libraries: dict[str, Path]) -> None:
    for name, library in libraries.items():
        line = f"  {name:<20}{library.stat().st_size / 1e6:5.1f} MB{seconds[name]:5.0f} CPU s"
        if name != COMMON:
            first_call = seconds[COMMON] + seconds[name]
            line += f", first call {first_call:.0f} of {FIRST_CALL_BUDGET}"
            line += ": OVER BUDGET" if first_call > FIRST_CALL_BUDGET else ""
        print(line)


def listings(builds: Sequence[Build]) -> list[str]:
    return [path.read_text() for build in builds for path in build.folder.rglob("*.ptx")]


def check_address_spaces(builds: Sequence[Build]) -> bool:
    """nvcc 13.0 can take every pointer in a closure for a local one, if its first capture is.

    The kernel then crashes. A program's `open` avoids that by capturing `this` before `&row`.
    """
    kernels = [kernel for listing in listings(builds) for kernel in listing.split(".entry ")[1:]]
    wrong = [k for k in kernels if "cvta.to.local" in k and "__local_depot" not in k]
    for kernel in wrong:
        print(f"  MISCOMPILED, with local addresses but no stack: {kernel.partition('(')[0]}")
    return not wrong


def check_spills(log: Path) -> bool:
    """To mend a spill, raise the limit on sm_12x of the kernel's tiling or program."""
    spills = SPILL.findall(log.read_text())
    for kernel, size in spills:
        name = subprocess.check_output(["c++filt", "--no-params", kernel], text=True)
        print(f"  SPILLS {size} bytes: {name.strip().replace('normkern::', '')}")
    return not spills


def check_fp4(builds: Sequence[Build], target: Target) -> bool:
    in_hardware = any(map(FP4_CONVERSION.search, listings(builds)))
    right = in_hardware == (target.suffix == "a")
    verdict = "ok" if right else "WRONG FP4 CONVERSION"
    print(f"  FP4 in {'hardware' if in_hardware else 'software'}: {verdict}", flush=True)
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(TARGETS)}")
    chosen = parser.parse_args().targets
    targets = [Target.parse(name) for name in chosen or TARGETS]

    log = Path("build/compile_all.log").absolute()
    log.parent.mkdir(exist_ok=True)
    log.write_text("")
    passed = [build_everything(target, log) for target in targets]
    if not chosen:
        passed.append(spot_check(Target.parse(SPOT_CHECK_TARGET), log))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BuildError as error:
        sys.exit(str(error))
