"""Normalises and quantises in one launch, and feeds the result to an FP8 matrix product.

The format suits a GB10 too, though it has run only on Hopper. docs/api.md says which GPU takes
which of the others.
"""

import torch

import normkern as nk

torch.manual_seed(0)
like = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.bfloat16}
x, norm_weight = torch.randn(64, 1024, **like), torch.rand(1024, **like)
projection = torch.randn(256, 1024, **like) / 32

if x.is_cuda:
    x_format = weight_format = nk.FP8()  # Row scales, which PyTorch takes from sm_89 on.
else:  # On the CPU, PyTorch's product takes only one scale for each tensor.
    x_format = nk.FP8(scale=torch.tensor([8 / 448]))
    weight_format = nk.FP8(scale=projection.abs().max().float().view(1) / 448)

w = nk.quantize(projection, weight_format)  # Once, when the model loads.
a = nk.rmsnorm_quant(x, norm_weight, x_format)
y = torch._scaled_mm(a.data, w.data.t(), a.scale, w.scale.t(), out_dtype=torch.bfloat16)

exact = nk.rmsnorm(x, norm_weight).float() @ projection.float().t()
print(f"FP8 against bf16: relative difference {(y - exact).norm() / exact.norm():.4f}")
