"""A progress line: rewritten in place on a terminal, a few lines in a log."""

import sys
import time
from threading import Lock

SECONDS_BETWEEN_LOG_LINES = 10.0


class Progress:
    def __init__(self, activity: str, total: int) -> None:
        self._activity, self._total, self._done = activity, total, 0
        self._started = self._shown = time.monotonic()
        self._lock = Lock()

    def advance(self) -> None:
        with self._lock:
            self._done += 1
            now, finished = time.monotonic(), self._done == self._total
            terminal = sys.stderr.isatty()
            if terminal or finished or now - self._shown >= SECONDS_BETWEEN_LOG_LINES:
                self._shown = now
                line = f"{self._activity}: {self._done}/{self._total}, {now - self._started:.0f} s"
                end = "\r" if terminal and not finished else "\n"
                print(line, end=end, file=sys.stderr, flush=True)
