"""Turning it on and off, copies, interruptions, threads and memory."""

import copy
import gc
import inspect
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import normkern as nk

from .calls import (
    CACHE,
    DEFAULTS,
    NEW_TOKENS,
    assert_close,
    assert_same,
    cache_contents,
    generate,
    prompt,
    tiny,
)

pytestmark = pytest.mark.usefixtures("plain_backends")

REPLAYS = NEW_TOKENS - 2


@pytest.fixture
def model(device):
    return tiny("Qwen3ForCausalLM", device)


def forward_calls(model):
    """How often a call of `generate` runs the model's Python."""
    code, calls = type(model).forward, []

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is inspect.unwrap(code).__code__:
            calls.append(None)

    sys.setprofile(profile)
    try:
        generate(model)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_only_this_model_changes_and_that_can_be_undone(model):
    other, attributes, members = copy.deepcopy(model), dict(vars(model)), dict(vars(type(model)))
    nk.cudagraph(model)
    nk.cudagraph(model)
    assert forward_calls(model) == 3  # The prompt, an eager step and the capture.
    assert forward_calls(other) == NEW_TOKENS
    assert dict(vars(type(model))) == members
    nk.cudagraph(model, enabled=False)
    assert vars(model).keys() == attributes.keys()
    assert forward_calls(model) == NEW_TOKENS


def test_patch_and_unpatch_leave_it_on(model):
    report = nk.cudagraph(model)
    for change in (nk.patch, nk.unpatch):
        change(model)
        generate(model)
    assert report.replayed == 2 * REPLAYS


def test_a_compiled_wrapper(model):
    compiled = torch.compile(model, backend="eager")
    report = nk.cudagraph(compiled)
    generate(compiled)
    assert report.replayed == REPLAYS


def test_what_cannot_generate_is_refused():
    for thing in (nn.Linear(2, 2), "model"):
        with pytest.raises(ValueError, match=r"^model must be"):
            nk.cudagraph(thing)


def test_another_librarys_generate_is_left_alone(model):
    model.generate = theirs = lambda **inputs: None
    assert "replaced the model's generate" in nk.cudagraph(model).reason
    nk.cudagraph(model, enabled=False)
    assert model.generate is theirs


COPIES = {
    "deep": copy.deepcopy,
    "shallow": copy.copy,
    "pickled": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_replays_its_own_weights(duplicate, is_patched, device):
    """In transformers 5.17 a model with a rotation cannot be pickled, with or without us."""
    original, stock = tiny("GPT2LMHeadModel", device), tiny("GPT2LMHeadModel", device)
    if is_patched:
        nk.patch(original)
    nk.cudagraph(original)
    generate(original)
    twin = duplicate(original)
    del original
    for each in (twin, stock):
        each.lm_head.weight.data = each.lm_head.weight.flip(0)
    assert_same(generate(twin), generate(stock))
    assert forward_calls(twin) == 3


ENDINGS = {
    "replayed": ({}, REPLAYS),
    "refused after the capture": ({"sliding_window": 4}, 0),
    "failed in the capture": ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 0),
}


@pytest.mark.parametrize(("changes", "replays"), ENDINGS.values(), ids=ENDINGS)
def test_the_model_is_freed_without_the_garbage_collector(changes, replays, device):
    model = tiny("LlamaForCausalLM", device, **copy.deepcopy(changes))
    generate(model)  # transformers' first call leaves cycles of its own.
    report = nk.cudagraph(model)
    gc.collect()
    gc.disable()
    try:
        cache = weakref.ref(generate(model)[CACHE])
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert (cache(), weight(), report.replayed) == (None, None, replays)
    finally:
        gc.enable()


class Interrupting(nn.SiLU):
    error = None

    def forward(self, x):
        if self.error and transformers.utils.import_utils.is_cuda_stream_capturing():
            raise self.error
        return super().forward(x)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_error_in_the_capture(error, model):
    expected = generate(model, do_sample=True)
    activation = model.model.layers[1].mlp.act_fn = Interrupting()
    report, activation.error = nk.cudagraph(model), error
    if error is KeyboardInterrupt:
        with pytest.raises(error):
            generate(model)
    else:
        assert_same(generate(model, do_sample=True), expected)
        assert "the capture failed in forward (test_lifecycle.py" in report.reason
    activation.error = None
    assert_same(generate(model, do_sample=True), expected)
    assert (report.reason, report.replayed) == (None, REPLAYS)


def test_an_error_between_the_steps_leaves_a_whole_cache(model):
    def interrupted():
        cache = transformers.DynamicCache(config=model.config)

        def processor(ids, scores):
            if ids.shape[1] == 14:
                raise KeyboardInterrupt
            return scores

        with pytest.raises(KeyboardInterrupt):
            generate(model, logits_processor=[processor], **{CACHE: cache})
        return cache_contents(cache)[0]

    expected, report = interrupted(), nk.cudagraph(model)
    assert_close(interrupted(), expected, 1e-4)
    generate(model)
    assert report.replayed == 6 + REPLAYS


def test_the_cache_follows_the_length_reached(model):
    sizes = []

    def call(limit):
        cache = transformers.DynamicCache(config=model.config)

        def stop(ids, scores):
            sizes.append(cache.layers[0].keys.untyped_storage().nbytes())
            return torch.full((len(ids),), ids.shape[1] == 14, device=ids.device)

        generate(model, stopping_criteria=[stop], max_new_tokens=limit, **{CACHE: cache})
        return sizes[-1], cache.layers[0].keys

    nk.cudagraph(model)
    (short, _), (long, keys) = call(NEW_TOKENS), call(32768)
    assert short == long == keys.nbytes // 13 * 128
    assert keys.untyped_storage().nbytes() == keys.nbytes


def test_a_hundred_calls_hold_no_more_memory_than_one(cuda):
    model = tiny("Qwen3ForCausalLM", cuda)
    report, held = nk.cudagraph(model), []
    for _ in range(100):
        generate(model, max_new_tokens=4)
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert all(last <= first for first, last in zip(held[0], held[-1]))
    assert report.captures == 100


@pytest.mark.usefixtures("little_room")
def test_threads_that_share_the_gpu_and_the_model(cuda):
    """One of them draws random numbers, allocates and waits for its results all the while."""
    model, done = tiny("Qwen3ForCausalLM", cuda), threading.Event()
    prompts = [prompt(model, (5 + index, 3)) for index in range(6)]
    expected, report = [generate(model, inputs) for inputs in prompts], nk.cudagraph(model)

    def neighbour():
        rounds = 0
        while not done.is_set():
            x = torch.randn(64 + rounds % 512, 512, device=cuda)
            assert (x @ x.T).trace().item() == pytest.approx(x.square().sum().item(), rel=1e-2)
            rounds += 1
        return rounds

    with ThreadPoolExecutor(3) as pool:
        busy = pool.submit(neighbour)
        try:
            actual = list(pool.map(lambda inputs: model.generate(**inputs, **DEFAULTS), prompts))
        finally:
            done.set()
        assert busy.result() > 0
    for ours, theirs in zip(actual, expected):
        assert_same(ours, theirs)
    assert report.replayed == len(prompts) * REPLAYS
