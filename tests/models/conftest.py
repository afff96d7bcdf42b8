from collections import defaultdict

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# So that its failed assertions show their values, as a test's own do.
pytest.register_assert_rewrite(f"{__package__}.parity", f"{__package__}.replay.calls")


def pytest_terminal_summary(terminalreporter):
    """From the tests' reports, which xdist's workers send too."""
    summarize_fused_blocks(terminalreporter)
    summarize_replays(terminalreporter)


def summarize_replays(terminalreporter):
    """With `-v`, it also gives the reason for each model that runs eagerly."""
    reasons = defaultdict(dict)
    for report in terminalreporter.getreports("passed"):
        if outcome := dict(report.user_properties).get("replay"):
            device, name, reason = outcome
            reasons[device][name] = reason
    for device, models in reasons.items():
        eager = {name: reason for name, reason in sorted(models.items()) if reason}
        replayed = len(models) - len(eager)
        terminalreporter.line(f"cudagraph on {device}: {replayed} of {len(models)} models replay")
        if terminalreporter.verbosity > 0:
            for name, reason in eager.items():
                terminalreporter.line(f"  {name}: {reason}")


def summarize_fused_blocks(terminalreporter):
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
