"""Compiles a prebuilt variant in kernel-builder's layout, with the JIT build's compiler calls."""

from __future__ import annotations

import math
import platform
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from normkern._jit import BuildError
from normkern._jit.blueprints import HIDE_SYMBOLS, Blueprint, build_headers, with_flags
from normkern._jit.build import Build
from normkern._jit.jobs import job_count
from normkern._jit.pool import compile_in_parallel
from normkern._jit.sources import Unit, own_sources, package_files
from normkern._jit.targets import Target
from normkern._jit.toolchain import Toolchain, find_toolchain

from .variant import Variant, manifest, source_hash

_EXTRA_SOURCES = ("python_module.cpp", "manylinux.cpp")
_OPS_PY = '''\
"""The op namespace of a prebuilt binary. Importing the binary registers its CUDA kernels."""

import torch

from . import {namespace}

ops = torch.ops.{namespace}


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{namespace}::{{op_name}}"
'''


def listed_capabilities() -> list[str]:
    """The capabilities in build.toml, such as 9.0+PTX and 12.1a."""
    lists = (table.get("cuda-capabilities", []) for table in manifest().values())
    return list(dict.fromkeys(capability for listed in lists for capability in listed))


def build_variant(capabilities: Sequence[str], log: Path) -> Variant:
    """The variant for this machine's CPU and CUDA toolkit, with code for `capabilities`."""
    targets = sorted({target for name in capabilities for target in _targets(name)})
    toolchain = find_toolchain(targets)
    namespace = f"_normkern_cuda_{source_hash()}"
    files = {
        **package_files(),
        "_ops.py": _OPS_PY.format(namespace=namespace).encode(),
        f"{namespace}.abi3.so": _compile(_module_blueprint(namespace, targets), toolchain, log),
    }
    cuda = "".join(toolchain.nvcc.version.split(".")[:2])
    name = f"torch-stable-abi210-cu{cuda}-{platform.machine()}-linux"
    return Variant.create(name, namespace, {"type": "cuda", "archs": list(capabilities)}, files)


def _targets(capability: str) -> list[Target]:
    match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", capability)
    if not match:
        raise BuildError(f"{capability!r} is not a capability such as 8.0, 9.0+PTX or 12.1a.")
    kinds = ("sm", "compute") if match[4] else ("sm",)
    return [Target(kind, int(match[1] + match[2]), match[3]) for kind in kinds]


def _module_blueprint(namespace: str, targets: Sequence[Target]) -> Blueprint:
    """Every family in one library, with the files that make it a portable Python module."""
    sources = own_sources()
    extra = {name: Path(__file__).with_name(name).read_bytes() for name in _EXTRA_SOURCES}
    listed = [unit for family in sources.units.values() for unit in family]
    units = tuple(
        with_flags(unit, HIDE_SYMBOLS, f"-DTORCH_EXTENSION_NAME={namespace}")
        for unit in (*listed, *(Unit(name, (), is_binding=True) for name in extra))
    )
    return Blueprint(
        "normkern", units, {**sources.files, **build_headers(), **extra}, tuple(targets)
    )


def _compile(blueprint: Blueprint, toolchain: Toolchain, log: Path) -> bytes:
    jobs = job_count()
    threads = min(jobs, len({target.capability for target in blueprint.targets}))
    # Each nvcc waits for its slowest architecture, so it takes twice the threads to fill the cores.
    files_at_once = min(jobs, math.ceil(2 * jobs / threads))
    units = [u if u.is_binding else with_flags(u, f"--threads={threads}") for u in blueprint.units]
    log.write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        build = Build(blueprint, toolchain, Path(scratch), log)
        compile_in_parallel([(build, unit) for unit in units], jobs=files_at_once)
        # A static runtime would need the glibc of this machine. The client picks the variant only
        # for a torch whose own runtime is recent enough. pip's packages have no libcudart.so, so
        # the runtime goes by its full name.
        runtime = f"-l:libcudart.so.{toolchain.nvcc.version.split('.')[0]}"
        return build.link_with(["--cudart=none", runtime]).read_bytes()
