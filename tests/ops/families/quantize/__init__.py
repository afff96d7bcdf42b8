"""The formats, and the producers: `quantize` and the quantising forms of other ops."""
