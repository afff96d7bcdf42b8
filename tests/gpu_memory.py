"""How much memory a GPU has free, where that memory may be the host's."""

import torch
from torch.cuda import mem_get_info as reported_by_cuda

from normkern._jit.jobs import free_bytes


def mem_get_info(device=None):
    """As torch's. On a GB10, CUDA counts the page cache as taken, though Linux gives it up."""
    free, total = reported_by_cuda(device)
    return free_bytes() if torch.cuda.get_device_properties(device).is_integrated else free, total
