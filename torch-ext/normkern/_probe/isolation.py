"""Keeps a probe and the program around it from noticing each other."""

from __future__ import annotations

from concurrent.futures import Future
from threading import Thread
from typing import Any, Callable, Optional, TypeVar

import torch
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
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
    if _is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def autocast_to(device: torch.device, dtype: MaybeDtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False)


def never_compiled_alone(function: Function) -> Function:
    """`torch.compile` then starts its graph in what `function` calls, as if it were not there.

    Otherwise every module that passes through it would count against one recompile limit.
    """
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` has made it."""
    marks = getattr(function, "__dict__", ())
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


def constant_in_traces(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@never_compiled_alone
def is_traced() -> bool:
    """Whether a compiler, tracer or transform is at work, and so should see the stock code."""
    return (
        is_dynamo_compiling()
        or eval_frame.get_eval_frame_callback() is not None  # Between two of dynamo's graphs.
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
