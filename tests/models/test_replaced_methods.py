"""Some tools add their LoRAs by replacing `forward` in PyTorch's own classes."""

import subprocess
import sys
from pathlib import Path

REPLACED_BEFORE_THE_IMPORT = """
import functools
import sys
import torch
from torch import nn

for cls in (nn.Conv2d, nn.Linear):
    doubled = lambda self, x, original=cls.forward: original(self, x) * 2
    cls.forward = functools.wraps(cls.forward)(doubled)

sys.path.insert(0, sys.argv[1])
import normkern as nk

class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch, self.norm = branch, nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(x + self.branch(x)), x + self.branch(x)

for branch in (nn.Conv2d(8, 8, 1), nn.Linear(8, 8)):
    model, x = Residual(branch).requires_grad_(False), torch.randn(2, 8, 4, 8)
    expected = model(x)
    assert nk.patch(model, fuse_small=True).patched
    torch.testing.assert_close(model(x), expected)
"""


def test_a_forward_that_was_replaced_before_the_import(tmp_path):
    script = tmp_path / "replaced.py"
    script.write_text(REPLACED_BEFORE_THE_IMPORT)
    subprocess.run([sys.executable, script, Path(__file__).parents[2] / "torch-ext"], check=True)
