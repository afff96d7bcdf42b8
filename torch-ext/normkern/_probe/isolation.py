"""Keeps a probe and the program around it from noticing each other."""

from __future__ import annotations

import sys
from concurrent.futures import Future
from threading import Thread
from typing import Any, Callable, Optional, TypeVar

import torch

Result = TypeVar("Result")
MaybeDtype = Optional[torch.dtype]


class Skip(Exception):
    """The code stays as it is. The message is the reason that the report gives."""


class Unrelated(Skip):
    """It is not shown to be what the probe looks for, as most modules are not."""


def isolated(probe: Callable[..., Result], *args: Any) -> Result | Skip:
    """What `probe` returns, or the `Skip` that it raises.

    Autocast, grad mode, dispatch modes and checkpointing all belong to a thread, so a new one
    starts without them and changes nothing for the others.
    """

    def run() -> Result | Skip:
        try:
            with torch.no_grad():
                return probe(*args)
        except Skip as skip:
            return type(skip)(*skip.args)  # A traceback would keep the probe's tensors alive.

    outcome: Future[Result | Skip] = Future()

    def work() -> None:
        sys.settrace(None)  # A coverage tool would take a probe for a call of the model.
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would refuse once the main thread has returned, as it may have in a server.
    thread = Thread(target=work)
    try:
        thread.start()
    except RuntimeError:
        return Skip("Python could not start a thread to probe it in")
    thread.join()
    return outcome.result()


def can_probe(device: torch.device) -> bool:
    """A probe reads its result back, which the capture of a CUDA graph forbids."""
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def autocast_dtype(device: torch.device) -> MaybeDtype:
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def autocast_to(device: torch.device, dtype: MaybeDtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False)
