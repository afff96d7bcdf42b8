"""What the build tells its user."""

import sys


class BuildError(RuntimeError):
    """The CUDA kernels could not be built or loaded. The message says why, and what to do."""


def say(message: str) -> None:
    print(f"normkern: {message}", file=sys.stderr, flush=True)
