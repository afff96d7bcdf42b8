"""Times whole models: stock, with `F.rms_norm` for their norms, and patched."""
