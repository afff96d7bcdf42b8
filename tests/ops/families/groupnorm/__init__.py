"""The norms over the channels of `[N, C, *]`: `groupnorm` and `channel_rmsnorm`."""
