"""The modulation and the gated add of diffusion transformers."""
