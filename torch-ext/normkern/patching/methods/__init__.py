"""Replaces whole methods that a probe has recognised.

replacement    what they share: the guard, the plans and the way back to the stock method
norms          the forward of an RMS norm or a LayerNorm
channel_norms  that of a GroupNorm, or of an RMS norm over channels
gates          a method that gates a packed input
experts        the forward of a mixture of experts whose weights are stacked
"""
