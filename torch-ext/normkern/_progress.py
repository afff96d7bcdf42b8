"""A progress line on stderr: rewritten in place on a terminal, and a few lines in a log file."""

from __future__ import annotations

import sys
import time
from threading import Lock

SECONDS_BETWEEN_LOG_LINES = 10.0


class Progress:
    def __init__(self, activity: str, total: int, *, is_shown: bool = True) -> None:
        self._activity, self._total, self._done = activity, total, 0
        self._is_shown = is_shown
        self._started = self._printed = time.monotonic()
        self._lock = Lock()

    def advance(self) -> None:
        if not self._is_shown:
            return
        with self._lock:
            self._done += 1
            now, finished = time.monotonic(), self._done == self._total
            terminal = sys.stderr.isatty()
            if terminal or finished or now - self._printed >= SECONDS_BETWEEN_LOG_LINES:
                self._printed = now
                line = f"{self._activity}: {self._done}/{self._total}, {now - self._started:.0f} s"
                end = "\r" if terminal and not finished else "\n"
                print(line, end=end, file=sys.stderr, flush=True)
