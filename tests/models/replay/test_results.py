"""A replayed call returns what the eager one does."""

import copy
import threading

import pytest
import torch
import transformers

import normkern as nk
from normkern.patching import payoff
from normkern.patching.dormancy import DORMANT

from .. import zoo
from ..tiny import language
from .calls import CACHE, NEW_TOKENS, assert_same, generate, prompt, tiny

pytestmark = pytest.mark.usefixtures("little_room")

# The first token comes from the prompt, and the second from an eager step.
REPLAYS = NEW_TOKENS - 2
KINDS = ["Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "GptOssForCausalLM", "Qwen3NextForCausalLM"]


def check(model, call=generate, replays=REPLAYS, tolerance=1e-4):
    expected = call(model)
    report = nk.cudagraph(model)
    assert_same(call(model), expected, tolerance)
    assert report.reason is None
    assert report.replayed >= replays
    return report


SETTINGS = {
    "sampled": {"do_sample": True, "top_k": 20, "temperature": 1.5, "output_scores": True},
    "several sequences": {"do_sample": True, "num_return_sequences": 3},
    "processors": {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "output_scores": True},
    "hidden states": {"output_hidden_states": True},
    "chunked prefill": {"prefill_chunk_size": 4},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_settings(settings, device):
    check(tiny("Qwen3ForCausalLM", device), lambda model: generate(model, **settings))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("lengths", [(1,), (9,), (23, 3)], ids=str)
def test_prompts(name, lengths, device):
    check(tiny(name, device), lambda model: generate(model, prompt(model, lengths)))


@pytest.mark.parametrize("name", KINDS)
def test_patched_models(name, device):
    model = tiny(name, device)
    nk.patch(model)
    check(model)


def test_modules_that_go_dormant_after_the_prompt(device, monkeypatch):
    index = torch.empty(0, device=device).get_device()
    monkeypatch.setitem(payoff.LARGE_BYTES, index, 2**13)
    stock = tiny("GPT2LMHeadModel", device)
    model = copy.deepcopy(stock)
    nk.patch(model)
    report, dormant = nk.cudagraph(model), []
    for lengths in ((3,), (40, 3), (3,)):
        inputs = prompt(model, lengths)
        assert_same(generate(model, inputs), generate(stock, inputs))
        assert report.reason is None
        dormant += [each for each in model.modules() if DORMANT in vars(each)]
    assert dormant
    assert report.replayed >= 3 * (REPLAYS - 1)


@pytest.mark.parametrize("name", KINDS)
def test_quantized_models(name, device):
    model = tiny(name, device)
    nk.quantize_model(model, nk.NVFP4(), head=nk.MXFP4())
    check(model)


@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, nk.FP8())]
)
@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "GptOssForCausalLM"])
def test_16_bits(name, format, dtype, device):
    """The tokens are given, since a rounding may break a tie."""
    model = tiny(name, device).to(dtype)
    if format:
        nk.quantize_model(model, format)

    def call(model):
        return generate(model, prefix_allowed_tokens_fn=lambda row, ids: [len(ids) + row])

    check(model, call, tolerance=0.1 if format else 0.03)


def test_autocast_and_inference_mode(device):
    def call(model):
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
            return generate(model, prefix_allowed_tokens_fn=lambda row, ids: [len(ids) + row])

    check(tiny("Qwen3ForCausalLM", device), call, tolerance=0.03)


@pytest.mark.parametrize("name", KINDS)
def test_the_returned_cache_serves_a_second_turn(name, device):
    def two_turns(model):
        inputs = prompt(model)
        first = generate(model, inputs)
        ids = torch.cat([first.sequences, inputs["input_ids"][:, :3]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, NEW_TOKENS + 3), value=1)
        return generate(model, {"input_ids": ids, "attention_mask": mask, CACHE: first[CACHE]})

    check(tiny(name, device), two_turns, replays=2 * REPLAYS)


def test_a_stop_leaves_the_random_generator_where_the_eager_call_does(device):
    model, lengths = tiny("Qwen3ForCausalLM", device), []

    def stop(ids, scores):
        lengths.append(ids.shape[1])
        return torch.full((len(ids),), ids.shape[1] == 14, device=device)

    def call(model):
        result = generate(model, do_sample=True, stopping_criteria=[stop], max_new_tokens=32768)
        result["scores"] = torch.rand(8, device=device)
        return result

    check(model, call, replays=5)
    assert lengths == 2 * list(range(8, 15))


def test_guidance_calls_the_model_between_the_steps(device):
    def call(model):
        return generate(model, prompt(model, (7,)), guidance_scale=2.0, output_scores=True)

    check(tiny("Qwen3ForCausalLM", device), call)


def test_embeddings_as_the_prompt(device):
    def call(model):
        inputs = prompt(model)
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
        return generate(model, inputs)

    check(tiny("Qwen3ForCausalLM", device), call)


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(128)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def test_a_streamer_in_a_worker_thread(device):
    model = tiny("Qwen3ForCausalLM", device)

    def stream():
        streamer = transformers.TextIteratorStreamer(tokenizer(), timeout=60)
        inputs = prompt(model, (7,)) | {"streamer": streamer}
        worker = threading.Thread(target=generate, args=(model, inputs))
        worker.start()
        pieces = list(streamer)
        worker.join()
        return pieces

    expected, report = stream(), nk.cudagraph(model)
    assert stream() == expected
    assert report.replayed == REPLAYS


def test_a_pipeline(device):
    model = tiny("Qwen3ForCausalLM", device)
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer(), device=device)
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    expected, report = pipeline("w20 w31 w42", **settings), nk.cudagraph(pipeline)
    assert pipeline("w20 w31 w42", **settings) == expected
    assert report.replayed == REPLAYS


@pytest.mark.parametrize("is_quantized", [False, True])
def test_adapters_that_change_between_calls(is_quantized, device):
    peft = pytest.importorskip("peft")
    model = tiny("Qwen3ForCausalLM", device)
    if is_quantized:
        nk.quantize_model(model, nk.NVFP4())
    report = nk.cudagraph(model)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    model.eval()

    def calls():
        for name in ("default", "other"):
            model.set_adapter(name)
            yield generate(model)
        with model.disable_adapter():
            yield generate(model)

    actual = list(calls())
    assert (report.reason, report.replayed) == (None, 3 * REPLAYS)
    nk.cudagraph(model, enabled=False)
    for ours, theirs in zip(actual, calls()):
        assert_same(ours, theirs)
    assert not torch.equal(actual[0].logits[-1], actual[1].logits[-1])


def test_weights_that_change_between_calls(device):
    model = tiny("Qwen3ForCausalLM", device)
    stock, report = copy.deepcopy(model), nk.cudagraph(model)
    generate(model)
    for each in (model, stock):
        each.model.norm.weight.data = each.model.norm.weight.data.flip(0)
        each.model.layers[0].self_attn.scaling = 1.0
        del each.model.layers[1].mlp.act_fn
        each.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    assert_same(generate(model), generate(stock))
    assert report.replayed == 2 * REPLAYS


@pytest.mark.usefixtures("plain_backends")
def test_an_image_with_positions_in_three_dimensions(device):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=zoo.TEXT | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision,
        image_token_id=200,
        vision_start_token_id=201,
    )
    model = language.random_model(lambda: transformers.Qwen2VLForConditionalGeneration(config))
    ids = torch.tensor([[20, 201, *[200] * 6, 21, 22]], device=device)
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 200).int(),
        "pixel_values": torch.randn(24, 3 * 2 * 2 * 2, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 6]], device=device),
    }
    check(model.to(device), lambda model: generate(model, inputs))


@pytest.mark.usefixtures("plain_backends")
def test_an_image_whose_tokens_see_each_other(device):
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    layers = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=zoo.TEXT | layers,
        vision_config=vision | {"intermediate_size": 32, "image_size": 8, "patch_size": 2},
        mm_tokens_per_image=4,
        image_token_index=200,
    )
    model = language.random_model(lambda: transformers.Gemma3ForConditionalGeneration(config))
    ids = torch.tensor([[20, *[200] * 4, 21, 22]], device=device)
    inputs = {
        "input_ids": ids,
        "token_type_ids": (ids == 200).long(),
        "pixel_values": torch.randn(1, 3, 8, 8, device=device),
    }
    check(model.to(device), lambda model: generate(model, inputs))
