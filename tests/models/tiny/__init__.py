"""Real architectures at a tiny size, with random weights and inputs.

`language` (transformers), `diffusion` and `pipelines` (diffusers) each have `NAMES` and `build`.
"""
