"""The unquantised call whose rows a producer encodes."""

from __future__ import annotations

import normkern as nk


def unquantized_call(producer, format, keep_normed=False, **arguments):
    """The op, and its keyword arguments, for those of any producer but `quantize`."""
    if producer is nk.act_and_mul_quant:
        return nk.act_and_mul, arguments
    residual = arguments.pop("residual", None)
    if residual is None:
        return (nk.rmsnorm if producer is nk.rmsnorm_quant else nk.layernorm), arguments
    op = nk.add_rmsnorm if producer is nk.rmsnorm_quant else nk.add_layernorm
    return op, {**arguments, "residual": residual}
