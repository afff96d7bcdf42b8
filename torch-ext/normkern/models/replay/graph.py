"""Captures a function's GPU work, and replays it.

It calls the CUDA driver, because `torch.cuda.CUDAGraph` involves the default random generator in
each capture. Meanwhile any other thread that samples gets an error, and after a capture that has
failed so does every thread. Here a step that draws random numbers just fails to be captured.
"""

from __future__ import annotations

import ctypes
import functools
from collections import defaultdict
from ctypes import byref, c_ulonglong, c_void_p
from typing import Any, Callable, NamedTuple

import torch

_NON_BLOCKING = 1  # The stream is not ordered with the default one, which other threads use.
_RELAXED = 2  # Any thread may allocate memory or query an event during the capture.


class _Lane(NamedTuple):
    """Where one graph at a time is captured, and keeps its intermediate results."""

    stream: torch.cuda.Stream
    pool: Any


# They are used again, since cuBLAS keeps a workspace for each stream that it has ever seen.
_idle_lanes: defaultdict[torch.device, list[_Lane]] = defaultdict(list)


class Graph:
    """`capture`, then any number of `replay`s, then `close`, which may also come at any time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lane: _Lane | None = None
        self._executable = c_void_p()

    @staticmethod
    def runs_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def capture(self, function: Callable[[], Any]) -> Any:
        """Returns what `function` does. Its tensors get their values from each replay."""
        graph = c_void_p()
        with torch.cuda.device(self._device):
            stream, pool = self._lane = _take_lane(self._device)
            handle = c_void_p(stream.cuda_stream)
            try:
                with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
                    try:
                        _call("cuStreamBeginCapture_v2", handle, _RELAXED)
                        result = function()
                    finally:
                        status = _driver().cuStreamEndCapture(handle, byref(graph))
                _check(status, "cuStreamEndCapture")
                _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_ulonglong())
            finally:
                if graph:
                    _driver().cuGraphDestroy(graph)
        return result

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            stream = c_void_p(torch.cuda.current_stream().cuda_stream)
            _call("cuGraphLaunch", self._executable, stream)

    def close(self) -> None:
        if self._executable:
            # The lane's next graph may run on another stream, and will use the same memory.
            torch.cuda.current_stream(self._device).synchronize()
            executable, self._executable = self._executable, c_void_p()
            _call("cuGraphExecDestroy", executable)
        lane, self._lane = self._lane, None
        if lane is not None:
            _idle_lanes[self._device].append(lane)


def _take_lane(device: torch.device) -> _Lane:
    try:
        return _idle_lanes[device].pop()
    except IndexError:
        # PyTorch hands its own streams out again and again, so another thread might have the same.
        handle = c_void_p()
        _call("cuStreamCreate", byref(handle), _NON_BLOCKING)
        return _Lane(torch.cuda.ExternalStream(handle.value, device), torch.cuda.MemPool())


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    _check(getattr(_driver(), name)(*args), name)


def _check(status: int, name: str) -> None:
    if status != 0:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name}: {(text.value or b'unknown error').decode()}")
