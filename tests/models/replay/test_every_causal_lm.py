"""Every causal LM of transformers that can be shrunk generates the same with `cudagraph`."""

import pytest
from transformers.models.auto import modeling_auto

import normkern as nk

from ..tiny import language
from .calls import assert_same, generate, tiny

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("plain_backends", "little_room"),
]

NAMES = sorted(set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
# A repeated token would tie in Doge's choice of keys, and `topk` may break a tie either way.
SETTINGS = {"use_cache": True, "no_repeat_ngram_size": 1}
# Their first two layers have no attention, and `generate` needs one that has.
WITH_ATTENTION = {
    "BambaForCausalLM": {"attn_layer_indices": [1]},
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "RecurrentGemmaForCausalLM": {"num_hidden_layers": 3},
}


@pytest.mark.parametrize("name", NAMES)
def test_generation(name, device, record_property):
    if name in language.LEFT_OUT:
        pytest.skip(f"{name}: {language.LEFT_OUT[name]}")
    try:
        model = tiny(name, device, **WITH_ATTENTION.get(name, {}))
        expected = generate(model, **SETTINGS)
    except Exception as error:
        pytest.skip(f"{name} does not generate without cudagraph: {error!r}")
    report = nk.cudagraph(model)
    actual = generate(model, **SETTINGS)
    record_property("replay", (device.type, name, report.reason))
    assert_same(actual, expected)
    assert report.reason or report.replayed >= 8
