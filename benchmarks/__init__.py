"""Benchmarks: `python -m benchmarks` times the ops, `python -m benchmarks.models` whole models."""
