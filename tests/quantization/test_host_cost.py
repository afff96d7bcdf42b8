"""A token waits for Python, so a quantised block may make few more calls than the stock one."""

import copy

import pytest
import torch
from models.test_host_cost import LAYERS, python_calls
from torch.utils._python_dispatch import TorchDispatchMode

from .formats import IN, KINDS, linear, uneven

# As a multiple of the stock block's.
MOST_CALLS = {"fp8": 1.35, "fp8_weight_only": 1.15, "nvfp4_weight_only": 1.15}


@pytest.mark.parametrize("kind", MOST_CALLS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_quantised_block_makes_few_more_python_calls(name, kind):
    stock, args, kwargs = LAYERS[name][0]()
    quantized = copy.deepcopy(stock)
    assert KINDS[kind].quantize(quantized).quantized
    for block in (stock, quantized):
        block(*args, **kwargs)
    (theirs, _), (ours, _) = (python_calls(each, *args, **kwargs) for each in (stock, quantized))
    print(f"\n{name}, {kind}: {ours} Python calls, and {theirs} in the stock block")
    assert ours <= MOST_CALLS[kind] * theirs


class EveryOperator(TorchDispatchMode):
    """Lists the names of PyTorch's operators too, views included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name().partition("::")[2])
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_rows_of_fp8_take_two_operators_and_no_view(dtype, bias):
    """Meta tensors take the path of a GPU's."""
    layer = KINDS["fp8"].layer(linear(dtype, "meta", bias))
    x = uneven(2, 40, IN, dtype=dtype, device="meta")
    with EveryOperator() as seen:
        layer(x)
    assert seen.names == ["quantize", "scaled_product"]
