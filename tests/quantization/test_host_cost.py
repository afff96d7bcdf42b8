"""A token waits for Python, so a quantised block may make few more calls than the stock one."""

import copy

import pytest
from models.test_host_cost import LAYERS, python_calls

from .formats import KINDS


@pytest.mark.parametrize("kind", ["fp8", "fp8_weight_only", "nvfp4_weight_only"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_quantised_block_makes_at_most_two_fifths_more_python_calls(name, kind):
    stock, args, kwargs = LAYERS[name][0]()
    quantized = copy.deepcopy(stock)
    assert KINDS[kind].quantize(quantized).quantized
    for block in (stock, quantized):
        block(*args, **kwargs)
    (theirs, _), (ours, _) = (python_calls(each, *args, **kwargs) for each in (stock, quantized))
    print(f"\n{name}, {kind}: {ours} Python calls, and {theirs} in the stock block")
    assert ours <= 1.4 * theirs
