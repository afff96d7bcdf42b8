"""Times whole models: stock and patched, eager and compiled."""
