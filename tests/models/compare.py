"""Sets a patched module beside its stock twin, and watches which operators run."""

import copy
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import normkern as nk
from normkern._ops import add_op_namespace_prefix

PREFIX = add_op_namespace_prefix("")


class Launches(TorchFunctionMode):
    """Counts the calls of normkern's forward operators that returned, by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.name() if isinstance(func, torch._ops.OpOverload) else ""
        if name.startswith(PREFIX) and "backward" not in name:
            self.counts[name.removeprefix(PREFIX)] += 1
        return result

    @property
    def total(self):
        return self.counts.total()


def randomised(module):
    """Ones and zeros, which norms start with, would hide a wrong weight or bias."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() == 1 or "norm" in name or not module._modules:
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.add_(0.3 * noise.to(parameter))
    return module


def twins(module, patch=nk.patch):
    """The module with random parameters, a patched copy, and the report."""
    patched = copy.deepcopy(randomised(module))
    return module, patched, patch(patched)


def normal(*shape, device="cpu", dtype=torch.bfloat16, scale=1.0, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + 0.3
    return (values * scale).to(device, dtype)


def transposed(x):
    """The same values, laid out as attention heads are after their transpose."""
    return x.transpose(-2, -3).contiguous().transpose(-2, -3)


def assert_same(actual, expected):
    """Equal dtypes and layouts, and values that differ by a rare rounding at most.

    A wrong order of roundings changes a quarter of all 16-bit values.
    """
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert _strides(ours) == _strides(theirs)
        noise = 1e-5 if ours.element_size() > 2 else 0.0
        equal = torch.isclose(ours, theirs, rtol=noise, atol=noise, equal_nan=True)
        assert equal.float().mean() >= 0.99
        torch.testing.assert_close(ours, theirs, rtol=2**-5, atol=2**-5, equal_nan=True)


def check_call(stock, patched, *args, launches, **kwargs):
    """Training, inference and a repeated inference each take a path of their own."""
    for grad in (True, False, False):
        with torch.set_grad_enabled(grad and torch.is_grad_enabled()):
            with Launches() as seen:
                actual = patched(*args, **kwargs)
            assert_same(actual, stock(*args, **kwargs))
        assert seen.total == launches


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm()).item()


def gradients(module, *inputs):
    """Of the inputs and parameters, under a loss that weighs every output differently."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = tree_leaves(module(*inputs))[0]
    loss = (y * normal(*y.shape, device=y.device, dtype=y.dtype, seed=7)).sum()
    wanted = [*inputs, *module.parameters()]
    return [g for g in torch.autograd.grad(loss, wanted, allow_unused=True) if g is not None]


def assert_same_gradients(patched, stock, *inputs):
    """For fp32 modules."""
    for ours, theirs in zip(gradients(patched, *inputs), gradients(stock, *inputs), strict=True):
        assert relative_error(ours, theirs) < 1e-5


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
