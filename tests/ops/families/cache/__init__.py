"""`write_cache`, the operator with which a replayed step writes its keys and values."""
