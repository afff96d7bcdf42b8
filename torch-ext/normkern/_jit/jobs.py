"""How many compilers may run at once."""

import os
import re
from pathlib import Path

from .messages import BuildError

_BYTES_PER_JOB = 1536 * 2**20
_MEMINFO = Path("/proc/meminfo")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def job_count() -> int:
    """NORMKERN_JOBS, or else one job a core, as far as half of the free memory allows."""
    requested = os.environ.get("NORMKERN_JOBS")
    if requested:
        if not requested.isdecimal() or int(requested) < 1:
            raise BuildError(f"NORMKERN_JOBS must be a positive integer, not {requested!r}.")
        return int(requested)
    # Only half, because on a GB10 this is also the GPU's memory, with a model running in it.
    affordable = free_bytes() // 2 // _BYTES_PER_JOB
    return max(1, min(len(os.sched_getaffinity(0)), affordable))


def free_bytes() -> int:
    """The host memory that this process could take, the page cache included."""
    available = re.search(r"MemAvailable: *(\d+) kB", _MEMINFO.read_text())
    free = int(available[1]) * 1024 if available else 0
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return free if limit == "max" else min(free, int(limit))
