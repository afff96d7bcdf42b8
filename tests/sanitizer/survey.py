"""Finds the kernels that each call launches, and chooses calls that reach them all."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import time

import torch
from ops.support.formats import FORMATS
from torch.profiler import ProfilerActivity, profile

from normkern._doctor import builds
from normkern._jit import load_kernels

from .launch import empty_buffer, launch

FULL_CLUSTER = 8
MARKER = "bitwise_not"  # The kernel that is launched before each call, to tell the calls apart.


def library_path(family=None):
    """The prebuilt binary, or the folder in which the cache keeps the families, or one of them."""
    if family is None:
        return builds.load().library
    if builds.prebuilt_library():
        sys.exit("a prebuilt binary does not say which of its kernels belong to a family")
    return load_kernels(family)[family]


def compiled_kernels(library):
    # The folder may also hold the libraries of older sources.
    files = load_kernels().values() if library.is_dir() else [library]
    usage = "".join(
        subprocess.check_output(["cuobjdump", "--dump-resource-usage", file], text=True)
        for file in files
    )
    names = set(map(_plain_name, re.findall(r"Function (\S+):", usage)))
    # The probe is there to be asked about, and is never launched.
    return {name for name in names if "::probe(" not in name}


def trace_kernels(calls, device, trace):
    """The profiler's record of each marker and kernel of ours, in the order of their launches."""
    launch(calls[0], device)
    flag = torch.zeros(1, dtype=torch.bool, device=device)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        # The profiler drops kernels that its clock puts outside its window.
        time.sleep(0.2)
        for call in calls:
            flag.bitwise_not_()
            launch(call, device, empty_buffer)
        torch.cuda.synchronize()
        time.sleep(0.2)
    profiler.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    trace.unlink()
    wanted = re.compile(f"normkern|{MARKER}").search
    kernels = [e for e in events if e.get("cat") == "kernel" and wanted(e["name"])]
    return sorted(kernels, key=lambda kernel: kernel["args"]["correlation"])


def by_call(kernels, calls):
    groups = []
    for kernel in kernels:
        if MARKER in kernel["name"]:
            groups.append([])
        else:
            groups[-1].append(kernel)
    if len(groups) != len(calls):
        sys.exit(f"the profiler saw {len(groups)} markers in {len(calls)} calls")
    return groups


def choose(calls, launches):
    """The index of each call that does something with a kernel that no smaller call did."""
    seen, chosen = set(), []
    for index, (call, kernels) in enumerate(zip(calls, launches)):
        traits = {(k["name"], trait) for k in kernels for trait in _traits(call, k["args"])}
        if not traits <= seen:
            chosen.append(index)
            seen |= traits
    return chosen


def calls_a_matmul(kernels):
    """Whether PyTorch's matmul or grouped_mm runs between these, which only memcheck can follow.

    On Hopper they move their tiles by bulk copies. initcheck misses those writes, and racecheck
    ends with an internal error. Our kernels that only such calls launch have no shared memory.
    """
    beside_a_matmul = re.compile(r"finish_kernel<8>|gather_kernel|show_overflow_kernel").search
    return any(beside_a_matmul(kernel["name"]) for kernel in kernels)


def missed_kernels(compiled, launches):
    return sorted(compiled - {_plain_name(k["name"]) for kernels in launches for k in kernels})


def _traits(call, launched):
    """What sends one kernel down different branches."""
    if "weight_rows" in call.options:
        yield from _traits_of_product(call, launched)
        return
    if call.op == "routed_experts":
        yield from _traits_of_experts(call, launched)
        return
    (threads, rows_per_block, _), blocks = launched["block"], launched["grid"][0]
    team = sum(threads > limit for limit in (31, 32, 256))  # Lanes, a warp, warps, many warps.
    groups = -(-call.rows // rows_per_block)
    # Padding adds blocks as well, and so hides how many share a row.
    parts = blocks // groups if call.format in (None, *FORMATS) else 1
    yield "shape", team, rows_per_block > 1, blocks < groups, parts > 1, parts == FULL_CLUSTER
    yield "several tiles", call.width > 16_384, call.width > 65_536
    yield "tensors", *call.dtypes
    yield "edges", call.offset > 0, call.width % 8 > 0
    yield "rounding", call.options.get("rounding")
    yield "format", call.format
    yield "pairing", call.options.get("pairing")
    yield "tables", call.options.get("tables")
    yield "whole chunks of pixels", call.options.get("pixels", 0) % 8 == 0
    yield "eps", call.options.get("eps_on")
    yield "several heads", call.options.get("heads", 1) > 1


def _traits_of_product(call, launched):
    _, warps_in_a_row, groups_of_rows = launched["block"]
    yield "warps", warps_in_a_row, groups_of_rows
    yield "format and edges", call.format, call.offset > 0, call.width % 32
    yield "several steps", call.width > 128, call.width > 4096
    yield "dtypes", *call.dtypes.values()
    yield "op", call.op
    yield "parts of a row", launched["grid"][1] > 1


def _traits_of_experts(call, launched):
    yield "threads", *launched["block"]
    yield "format and edges", call.format, call.offset > 0, call.width % 32
    yield "several steps", call.width > 64, call.width > 1024
    yield "several tiles of tokens", call.rows > 8, call.rows > 128
    yield "dtypes", *call.dtypes.values()
    yield "gate", call.options["gate"]


def _plain_name(name):
    """Demangled as the profiler does it."""
    return torch._C._demangle(name).replace(" ", "")
