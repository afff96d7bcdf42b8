"""What RMSNorm and LayerNorm share.

Below, `T(v)` rounds to the input's dtype, `n` is the normalised row and `w` is
`weight + weight_offset`. Weight and bias broadcast over the input's leading dimensions.

    rounding="once"        T(n * w + bias)                 PyTorch, Gemma
    rounding="stepwise"    T(T(T(n) * T(w)) + bias)        Llama, diffusers' modulation

The last rounding goes to `out_dtype` if that is given.
"""
