"""Models with random weights, in the dtypes that `from_pretrained` gives for bf16.

They are made on their device, since initialising them on the host would outlast the benchmark.
"""

from typing import Any

import torch
from torch import Tensor, nn


def transformers_model(auto_class: str, device: torch.device, family: str, **settings: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(family, **settings)
    with device:
        model = getattr(transformers, auto_class).from_config(config, dtype=torch.bfloat16)
    return _with_random_norms(model).eval()


def diffusers_model(name: str, device: torch.device, **settings: Any) -> Any:
    import diffusers

    model_class, default = getattr(diffusers, name), torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with device:
            model = model_class(**settings)
    finally:
        torch.set_default_dtype(default)
    in_fp32 = set(model._keep_in_fp32_modules or ())
    for path, parameter in model.named_parameters():
        kept = in_fp32.intersection(path.split("."))
        parameter.data = parameter.data.to(torch.float32 if kept else torch.bfloat16)
    return _with_random_norms(model).eval()


def size_in_bytes(model: nn.Module) -> int:
    return sum(map(_bytes, (*model.parameters(), *model.buffers())))


def _bytes(tensor: Any) -> int:
    """torchao's weights claim the dtype that they stand for, and hold their codes inside."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def normal(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


@torch.no_grad()
def _with_random_norms(model: nn.Module) -> nn.Module:
    """Norms start with ones and zeros, which would hide a variant that drops a weight or a bias."""
    for module in model.modules():
        if "norm" in type(module).__name__.lower():
            for parameter in module.parameters(recurse=False):
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model
