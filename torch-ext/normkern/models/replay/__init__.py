"""`cudagraph`: `generate` replays its one-token steps from a CUDA graph.

hook       the methods that a model gains, and how they are copied
decoding   one call of `generate`: which of its steps run eagerly, are captured or are replayed
obstacles  what rules a replay out before a capture is tried
snapshot   the Python state that a captured step has read
arguments  what a step is given, and whether one graph serves two steps
step       a captured step, with its inputs and outputs
cache      the cache that such a step sees, whose shapes do not change
attention  keeps keys and values from being repeated for each query head
constants  makes constants on the GPU, where a model would copy them from the host
graph      the capture itself
report     what `cudagraph` returns
"""

from .hook import cudagraph

__all__ = ["cudagraph"]
