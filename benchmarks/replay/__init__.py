"""`cudagraph` on whole language models: `python -m benchmarks.replay`."""
