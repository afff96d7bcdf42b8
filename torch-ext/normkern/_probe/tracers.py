"""Steps aside for `torch.compile` and the other tracers.

It uses PyTorch's private names, and is the only module that uses dynamo's. None of those is looked
up at import, so the plain ops go on working if PyTorch renames one.
"""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def tracer_tests() -> tuple[Callable[[], Any], ...]:
    """Each tells whether one tracer is at work. The first is dynamo, between two of its graphs."""
    dynamo = torch._C._dynamo.eval_frame.get_eval_frame_callback
    return dynamo, torch._C._is_tracing, torch._C._are_functorch_transforms_active


def is_traced() -> bool:
    """Whether a compiler, tracer or transform is at work, and so should see the stock code."""
    if is_dynamo_compiling():
        return True
    return any(test() for test in tracer_tests()) or forward_ad._current_level >= 0


def never_compiled_alone(function: Function) -> Function:
    """`torch.compile` then starts its graph in what `function` calls, as if it were not there.

    Otherwise every module that passes through it would count against one recompile limit.
    """
    eval_frame = torch._C._dynamo.eval_frame
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` has made it."""
    marks = getattr(function, "__dict__", ())
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


def uncompiled(module: Any) -> Any:
    """The module inside what `torch.compile(module)` returns. Any other is returned as it is."""
    return dict(module.named_children()).get("_orig_mod", module)


def constant_in_traces(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
