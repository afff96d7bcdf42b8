"""Every architecture of transformers and diffusers that can be shrunk, before and after `patch`."""

import pytest
import transformers

from .blocks import block_names, fused_blocks
from .parity import Twins
from .tiny import diffusion, language, pipelines

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("without_cudnn")]

# The stock models raise in bf16.
FP32_ONLY = ["FNetForMaskedLM", "MraForMaskedLM"]
if transformers.__version__.startswith("5.17."):
    FP32_ONLY.append("DeepseekV4ForCausalLM")
# These modules get a convolution's result, whose rows are not contiguous, and run as written.
UNSUITED = {
    "Inkling2ForCausalLM": "*.v_proj.norm",
    "Inkling2LoopForCausalLM": "*.v_proj.norm",
    "InklingForCausalLM": "*.k_norm",
    "SanaTransformer2DModel": "*.ff",
    "SanaVideoTransformer3DModel": "*.ff",
    "SanaWMTransformer3DModel": "*.mlp",
}


@pytest.mark.parametrize("name", language.NAMES)
def test_transformers(name, device):
    check(language, name, device)


@pytest.mark.parametrize("name", diffusion.NAMES)
def test_diffusers(name, device, record_property):
    twins = check(diffusion, name, device)
    blocks = block_names(twins.patched)
    assert blocks
    fused = fused_blocks(twins.patched, twins.report.patched)
    record_property("fused blocks", (name, len(fused), len(blocks)))


@pytest.mark.parametrize("name", pipelines.NAMES)
def test_denoising_loop(name, device):
    twins = Twins(pipelines.build(name), device)
    twins.check_answers()
    twins.check_kernels_run()


def check(library, name, device):
    if name in library.LEFT_OUT:
        pytest.skip(f"{name}: {library.LEFT_OUT[name]}")
    twins = Twins(library.build(name), device)
    twins.check_answers(in_bf16=name not in FP32_ONLY)
    twins.check_kernels_run(UNSUITED.get(name))
    return twins
