"""Real architectures at a tiny size, with random weights and inputs.

`language` and `mixtures` (transformers), `diffusion` and `pipelines` (diffusers) each have `NAMES`
and `build`. `language` and `diffusion` also have `LEFT_OUT`, the names that they cannot build,
each with the reason.
"""
