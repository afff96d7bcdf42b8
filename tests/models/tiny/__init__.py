"""Real architectures at a tiny size, with random weights and inputs.

`language` (transformers), `diffusion` and `pipelines` (diffusers) each have `NAMES` and `build`.
The first two also have `LEFT_OUT`, the names that they cannot build, each with the reason.
"""
