"""Compiles the CUDA kernels on first use, where there is no prebuilt binary."""
