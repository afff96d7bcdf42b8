"""A graph for the CPU. Like a CUDA graph, it repeats the captured operators on the same memory."""

from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from normkern.models.replay.attention import Heads

SYNCS = {"_local_scalar_dense", "equal", "is_nonzero", "item", "nonzero", "masked_select"}
SYNCS |= {"_unique2", "unique_dim", "unique_consecutive", "bincount"}


def refuse():
    raise RuntimeError("operation not permitted when stream is capturing")


class NoHostCopies(TorchFunctionMode):
    """A tensor for which the model names a device would be on the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.tolist or (function is torch.tensor and "device" in kwargs):
            refuse()
        return function(*args, **kwargs)


class RecordedGraph(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.calls, self._overwritten = [], []

    @staticmethod
    def runs_on(device):
        return True

    def capture(self, function):
        """A real capture computes nothing, so this one takes its writes back."""
        try:
            with (
                mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
                NoHostCopies(),
                self,
            ):
                return function()
        finally:
            while self._overwritten:
                tensor, values = self._overwritten.pop()
                tensor.copy_(values)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if Heads in types:
            return NotImplemented
        kwargs = kwargs or {}
        if syncs(operator, args, kwargs):
            refuse()
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        named = {each.name: value for each, value in zip(operator._schema.arguments, args)} | kwargs
        written = [named.get(each.name) for each in operator._schema.arguments if each.is_write]
        self._overwritten += [(each.detach(), each.clone()) for each in tensors(written)]
        result = operator(*args, **kwargs)
        inputs = {memory_of(each) for each in tensors((args, kwargs))}
        new = [None if memory_of(each) in inputs else each.detach() for each in tensors(result)]
        if written or any(each is not None for each in new):
            frozen = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            self.calls.append((operator, *frozen, new))
        return result

    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, tensors(operator(*args, **kwargs))):
                if output is not None:
                    output.untyped_storage().copy_(value.untyped_storage())

    def close(self):
        self.calls = []


def syncs(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None and operator._overloadname == "Tensor"
    # A tensor that is made from a list would be copied from the host.
    return name in SYNCS or (name == "lift_fresh" and args[0].dim() > 0)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()
