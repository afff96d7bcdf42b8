"""Describes the machine and the software that a run measures."""

import os
import platform
import re
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from normkern._doctor import builds
from normkern._jit.jobs import free_bytes

PACKAGES = (
    "normkern",
    "triton",
    "flashinfer-python",
    "quack-kernels",
    "liger-kernel",
    "humming-kernels",
    "gemlite",
)


def describe(device: str) -> dict[str, Any]:
    versions = {"torch": str(torch.__version__), "cuda": torch.version.cuda}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "gpu": torch.cuda.get_device_name(device),
        "cpu": describe_cpu(),
        "date": datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
        "versions": versions,
    }


def describe_cpu() -> str:
    """An Arm host's kernel gives no model name, and a virtual machine's may give a vague one."""
    text = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)", text, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if {"cpu family", "model"} <= fields.keys():
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {len(os.sched_getaffinity(0))} cores"


def free_memory(device: str) -> int:
    if torch.cuda.get_device_properties(device).is_integrated:
        return free_bytes()  # On a GB10, CUDA does not count the page cache as free.
    return torch.cuda.mem_get_info(device)[0]


def build_normkern(device: str) -> None:
    """A family's first call may compile it, which takes longer than a job is allowed."""
    builds.load()
