"""How quantised rows lie in memory. The formats, `Quantized` and the producers all build on this.

encoding   a format in the form that operators take it, and the buffers that it needs
buffers    allocates or checks one such buffer
swizzle    the tiles in which Blackwell reads block scales
decoding   the values of codes
"""
