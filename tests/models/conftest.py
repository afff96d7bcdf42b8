import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# So that its failed assertions show their values, as a test's own do.
pytest.register_assert_rewrite(f"{__package__}.parity")


def pytest_terminal_summary(terminalreporter):
    """Adds up the fused blocks from the tests' reports, which xdist's workers send too."""
    counts = {}
    for report in terminalreporter.getreports("passed"):
        if count := dict(report.user_properties).get("fused blocks"):
            counts[count[0]] = count[1:]
    if counts:
        fused, wholly, blocks = map(sum, zip(*counts.values()))
        models = sum(fused == blocks for fused, _, blocks in counts.values())
        terminalreporter.line(
            f"diffusers: {fused} of {blocks} blocks are fused, {wholly} of them with no fallback, "
            f"and every block in {models} of {len(counts)} transformers"
        )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def plain_backends(monkeypatch):
    """Does without cuDNN and oneDNN, which would spoil a comparison with the stock model.

    cuDNN's TF32 turns the last bit of a norm's result into the tenth of a convolution's. Small
    models get NaN gradients, patched or not, from its attention on Hopper, and from oneDNN's bf16
    Conv3d on an AMD EPYC.
    """
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends), torch.backends.cudnn.flags(enabled=False):
        yield
