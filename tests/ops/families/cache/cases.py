"""It has no public function and no result, so `contract/` only runs `opcheck` on it."""

import torch

from normkern.ops.cache import write_cache
from ops.support.case import OpFamily


def call_write_cache(device):
    shapes = [(2, 3, 5, 16), (2, 3, 5, 8), (2, 3, 1, 16), (2, 3, 1, 8)]
    tensors = (torch.randn(shape, device=device) for shape in shapes)
    write_cache(*tensors, torch.tensor([7], device=device), 4)


FAMILY = OpFamily(ops={}, kernels={}, call_other_operators=call_write_cache)
