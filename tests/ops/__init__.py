"""Tests of the public ops, on the CPU and on a GPU."""
