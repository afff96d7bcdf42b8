"""The flags of the compilers and the linker, which follow kernel-builder's.

They are part of the cache's keys, so they hold no path of this machine. A build folder reaches
torch and CUDA through the links named here.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .sources import Unit
from .targets import Target

TORCH_LINK = "external/torch"
CUDA_LINK = "external/cuda"

LINK_FLAGS = (
    "-shared",
    "--no-device-link",
    "-Xlinker=--no-undefined",
    f"-L{TORCH_LINK}/lib",
    f"-L{CUDA_LINK}/lib",  # pip's CUDA runtime is in lib, but its nvcc looks only in lib64.
    "-ltorch_cpu",
    "-ltorch_cuda",
)
# A private runtime, because torch's may be older than this nvcc's output needs.
STATIC_RUNTIME = "--cudart=static"

_STABLE_ABI_2_10 = "0x020a000000000000"
_SHARED_FLAGS = ("-O3", "-DNDEBUG", "-DCUDA_KERNEL", "-DUSE_CUDA", "-fPIC")


def compile_flags(unit: Unit, targets: Sequence[Target]) -> list[str]:
    """For the C++ compiler if `unit` is a binding file, and otherwise for nvcc."""
    if unit.is_binding:
        own = [
            # The standard that torch's headers ask for. torch's version compares as a version.
            "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17",
            f"-isystem{TORCH_LINK}/include",
            f"-DTORCH_TARGET_VERSION={_STABLE_ABI_2_10}",
        ]
    else:
        own = [
            "-std=c++17",
            "--expt-relaxed-constexpr",
            "--expt-extended-lambda",
            "--forward-unknown-to-host-compiler",
            *(target.nvcc_flag() for target in targets),
        ]
    return [*own, *_SHARED_FLAGS, *unit.flags]
