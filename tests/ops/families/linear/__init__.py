"""Tests of `quantized_linear`."""
