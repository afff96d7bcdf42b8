"""The ops in plain PyTorch: the CPU path, and a statement of what the kernels compute."""
