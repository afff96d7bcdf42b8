"""A process that runs functions on request, and may hang or die without harm to the others."""

import gc
import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from benchmarks.timing import CaptureError

T = TypeVar("T")

START_SECONDS = 300.0


class WorkerError(Exception):
    """A request that gave no result. After a fatal one the worker's process is gone."""

    def __init__(self, status: str, detail: str, fatal: bool) -> None:
        super().__init__(status, detail, fatal)
        self.status, self.detail, self.fatal = status, detail, fatal


class Worker:
    def __init__(self, device: str) -> None:
        self.device = device
        self._process: BaseProcess | None = None
        self._greeted = False
        self._start()

    def ask(
        self, function: Callable[..., T], *arguments: Any, timeout: float, on_gpu: bool = True
    ) -> T:
        """`function(*arguments, device)`, run in the process. The GPU is idle when it returns.

        The process takes no GPU memory until its first request on the GPU.
        """
        # Replaced only now, so that the new one's imports cannot disturb a timing elsewhere.
        if self._process is None:
            self._start()
        try:
            if not self._greeted:
                self._greeted = self._receive(START_SECONDS)
            self._connection.send((function, arguments, self.device if on_gpu else "cpu"))
            reply: T | WorkerError = self._receive(timeout)
        except TimeoutError as error:
            reply = WorkerError("hangs", str(error), fatal=True)
        except (EOFError, OSError):
            reply = WorkerError("crashes", "the process died", fatal=True)
        if isinstance(reply, WorkerError):
            if reply.fatal:
                self.stop()
            raise reply
        return reply

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._greeted = False
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def _receive(self, timeout: float) -> Any:
        if not self._connection.poll(timeout):
            raise TimeoutError(f"no answer in {timeout:g} s")
        return self._connection.recv()


def _serve(connection: Connection) -> None:
    torch.set_num_threads(1)
    with suppress(EOFError, KeyboardInterrupt):
        connection.send(True)
        while True:
            connection.send(_answer(*connection.recv()))


@cache
def _leave_the_default_stream() -> None:
    """That stream cannot be captured, and a backward pass runs on its forward's stream."""
    torch.cuda.set_stream(torch.cuda.Stream())


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...], device: str) -> Any:
    if device == "cuda":
        _leave_the_default_stream()
    try:
        reply = function(*arguments, device)
    except CaptureError as error:
        return WorkerError("fails", _summary(error), fatal=True)
    except ModuleNotFoundError as error:
        reply = WorkerError("missing", _summary(error), fatal=False)
    except Exception as error:
        reply = WorkerError("fails", _summary(error), fatal=False)

    # Freezing the survivors keeps the next collection short, even with compilers loaded.
    gc.collect()
    gc.freeze()
    if device == "cuda":
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError as error:
            return WorkerError("crashes", _summary(error), fatal=True)
    return reply


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:1000]
