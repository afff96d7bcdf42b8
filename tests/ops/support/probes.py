"""Observes what a call does besides returning: operators, allocations and launches."""

from __future__ import annotations

import ctypes
import os
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from normkern._ops import add_op_namespace_prefix

NAMESPACE = add_op_namespace_prefix("")


def operator_names():
    """Of every operator, without the namespace or an overload."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith(NAMESPACE))
    return sorted({name.removeprefix(NAMESPACE).partition(".")[0] for name in names})


class OperatorCalls(TorchDispatchMode):
    """Records the calls of normkern's operators as `(operator, arguments)`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name().startswith(NAMESPACE):
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def allocated_bytes(call):
    """All that `call` takes from the GPU's allocator, even if it gives it back."""
    counter = "allocated_bytes.all.allocated"
    before = torch.cuda.memory_stats()[counter]
    call()
    return torch.cuda.memory_stats()[counter] - before


def capture(call, **options):
    """A CUDA graph of `call`, and the result that its replays write."""
    call()  # Loading a kernel is not allowed during a capture.
    graph = torch.cuda.CUDAGraph(**options)
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def has_tiled_kernels():
    """sm_75's code has none, and NORMKERN_ARCH may ask for that code on any GPU."""
    return torch.cuda.get_device_capability() >= (8, 0) and "NORMKERN_ARCH" not in os.environ


def count_launches(call):
    """The kernels, copies and fills that `call` puts on the GPU."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph, _ = capture(call, keep_graph=True)
    handle, nodes = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    status = ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes))
    assert status == 0, f"cuGraphGetNodes returned {status}"
    return nodes.value
