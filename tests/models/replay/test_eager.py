"""What cannot be replayed runs eagerly, with the same result and a reason in the report."""

import contextvars
import itertools
import random
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import normkern as nk

from .calls import CACHE, NEW_TOKENS, assert_same, generate, prompt, tiny

pytestmark = pytest.mark.usefixtures("plain_backends", "little_room")


def check(build, reason, call=generate):
    """Each call gets a new model, since these keep state."""
    expected, model = call(build()), build()
    report = nk.cudagraph(model)
    assert_same(call(model), expected)
    assert reason in report.reason
    assert reason in repr(report)
    return report


def with_activation(make, device):
    def build():
        model = tiny("Qwen3ForCausalLM", device)
        model.model.layers[1].mlp.act_fn = make().to(device)
        return model

    return build


class Scaled(nn.Module):
    def forward(self, x):
        return x * self.factor(x)


class Counter(Scaled):
    calls = 0

    def factor(self, x):
        self.calls += 1
        return 1 if self.calls < 8 else 3


class CounterOnTheHost(Scaled):
    def __init__(self):
        super().__init__()
        self.calls = torch.zeros(())

    def factor(self, x):
        return self.calls.add_(1)


class CounterInABuffer(Scaled):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def factor(self, x):
        return self.calls.add_(1)


class CounterWithoutAVersion(CounterInABuffer):
    def factor(self, x):
        return self.calls.data.add_(1)


class CounterInAnArray(Scaled):
    def __init__(self):
        super().__init__()
        self.calls = np.zeros(1)

    def factor(self, x):
        self.calls += 1
        return float(self.calls[0])


class Slots:
    __slots__ = ("calls",)


class Tally(list):
    pass


class CounterInAnObject(Scaled):
    def __init__(self, cls):
        super().__init__()
        self.holder = cls()
        self.holder.calls = 0

    def factor(self, x):
        self.holder.calls += 1
        return self.holder.calls


settings = types.ModuleType("settings")


class CounterInAPythonModule(Scaled):
    def __init__(self):
        super().__init__()
        settings.calls = 0

    def factor(self, x):
        settings.calls += 1
        return settings.calls


class CounterInAContext(Scaled):
    def __init__(self):
        super().__init__()
        self.calls = contextvars.ContextVar("calls", default=0)

    def factor(self, x):
        self.calls.set(self.calls.get() + 1)
        return self.calls.get()


class History(Scaled):
    def __init__(self):
        super().__init__()
        self.seen = {"inputs": []}

    def factor(self, x):
        self.seen["inputs"].append(x)
        return len(self.seen["inputs"])


class CounterInTheClass(Scaled):
    def __init__(self):
        super().__init__()
        type(self).calls = 0

    def factor(self, x):
        type(self).calls += 1
        return self.calls


class GlobalCounter(Scaled):
    def __init__(self):
        super().__init__()
        global CALLS
        CALLS = 0

    def factor(self, x):
        global CALLS
        CALLS += 1
        return CALLS


def counter_in_a_closure():
    module, calls = nn.Identity(), 0

    def forward(x):
        nonlocal calls
        calls += 1
        return x * calls

    module.forward = forward
    return module


class Logged(Scaled):
    def __init__(self):
        super().__init__()
        self.log = [].append

    def factor(self, x):
        self.log(None)
        return self.count

    @property
    def count(self):
        return len(self.log.__self__)


class Iterated(Scaled):
    def __init__(self):
        super().__init__()
        self.factors = itertools.count(1)

    def factor(self, x):
        return next(self.factors)


class Drawn(Scaled):
    def __init__(self):
        super().__init__()
        random.seed(0)

    def factor(self, x):
        return random.uniform(0, 2)


class Syncing(Scaled):
    def factor(self, x):
        return x.abs().max().item()


class Selecting(Scaled):
    def factor(self, x):
        return x[x > 0].mean()


class FromAList(Scaled):
    def factor(self, x):
        return torch.tensor([2.0], device=x.device)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Counter, "keeps Python state in model.model.layers.1.mlp.act_fn.calls"),
        (CounterOnTheHost, "act_fn.calls"),
        (CounterInABuffer, "act_fn.calls"),
        (CounterWithoutAVersion, "act_fn.calls"),
        (CounterInAnArray, "act_fn.calls"),
        (lambda: CounterInAnObject(Slots), "act_fn.holder.calls"),
        (lambda: CounterInAnObject(Tally), "act_fn.holder.calls"),
        (CounterInAPythonModule, "settings.calls"),
        (CounterInAContext, "act_fn.calls"),
        (History, "act_fn.seen.inputs"),
        (CounterInTheClass, "CounterInTheClass.calls"),
        (GlobalCounter, "keeps Python state in CALLS"),
        (counter_in_a_closure, "keeps Python state in calls"),
        (Logged, "act_fn.log"),
        (Iterated, "act_fn.factors is a count"),
        (Drawn, "draws random numbers"),
        (Syncing, "waits for the GPU"),
        (Selecting, "waits for the GPU"),
        (FromAList, "the capture failed"),
    ],
)
def test_steps_that_a_graph_cannot_repeat(make, reason, device):
    assert check(with_activation(make, device), reason).replayed == 0


def test_a_users_module_without_state_is_replayed(device):
    class SetUpOnce(Scaled):
        constant = None

        def factor(self, x):
            if self.constant is None and x.shape[1] == 1:
                self.constant = 2.0
            return torch.tensor(2.0, device=x.device)

    def build():
        model = tiny("Qwen3NextForCausalLM", device)
        model.model.norm = nn.Sequential(model.model.norm, SetUpOnce())
        return model

    model = build()
    report = nk.cudagraph(model)
    assert_same(generate(model), generate(build()))
    assert (report.reason, report.replayed) == (None, NEW_TOKENS - 3)


def test_an_attribute_that_cannot_be_read_stops_nothing(device):
    class Unreadable(list):
        def __len__(self):
            raise OSError("it is closed")

    def make():
        module = nn.SiLU()
        module.records = Unreadable()
        return module

    check(with_activation(make, device), "it is closed")


def test_dropout(cuda):
    check(with_activation(lambda: nn.Dropout(0.5), cuda), "the capture failed")


def test_dynamic_rope(device):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    changes = {"rope_parameters": rope, "max_position_embeddings": 14}
    check(lambda: tiny("LlamaForCausalLM", device, **changes), "waits for the GPU")


def test_a_window_that_only_the_cache_knows(device):
    """Llama's mask has no window, but its cache takes one from a stray setting."""
    report = check(lambda: tiny("LlamaForCausalLM", device, sliding_window=12), "masks do not hide")
    assert report.replayed > 0  # Until the window is full.


def test_a_users_forward_that_counts_the_masks_columns(device):
    def build():
        model = tiny("Qwen3ForCausalLM", device)
        stock = model.model.forward

        def forward(attention_mask, **others):
            outputs = stock(attention_mask=attention_mask, **others)
            outputs.last_hidden_state *= attention_mask.shape[1]
            return outputs

        model.model.forward = forward
        return model

    check(build, "other logits")


def test_attention_that_counts_its_keys(device):
    check(lambda: tiny("GPTNeoForCausalLM", device), "cache of fixed size")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted"),
        ({"use_cache": False}, "no DynamicCache"),
        ({"cache_implementation": "static", "disable_compile": True}, "'static'"),
        ({"output_attentions": True}, "attention weights"),
    ],
)
def test_settings(settings, reason, device):
    def build():
        return tiny("Qwen3ForCausalLM", device, attn_implementation="eager")

    check(build, reason, lambda model: generate(model, prompt(model, (7,)), **settings))


def test_a_static_cache_is_compiled_as_it_was(device):
    def call(model):
        options = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True)
        options._compile_all_devices = True
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        return generate(model, compile_config=options, max_new_tokens=3, **{CACHE: cache})

    stock, model = (tiny("LlamaForCausalLM", device, num_hidden_layers=1) for _ in range(2))
    report = nk.cudagraph(model)
    assert_same(call(model), call(stock))
    assert "StaticCache" in report.reason
    assert_same(generate(model), generate(stock))
    assert (report.reason, report.replayed) == (None, NEW_TOKENS - 2)


def test_a_dispatch_mode_sees_every_step(device):
    counts = []

    def call(model):
        with FlopCounterMode(display=False) as counter:
            result = generate(model, max_new_tokens=4)
        counts.append(counter.get_total_flops())
        return result

    check(lambda: tiny("Qwen3ForCausalLM", device), "dispatch mode", call)
    assert counts[0] == counts[1]


def test_a_hook_runs_at_every_step_and_only_while_it_is_there(device):
    model, calls = tiny("Qwen3ForCausalLM", device), []
    report = nk.cudagraph(model)
    with model.model.norm.register_forward_hook(lambda *arguments: calls.append(None)):
        generate(model)
    assert (len(calls), report.reason) == (NEW_TOKENS, "model.norm has a forward hook")
    with nn.modules.module.register_module_forward_pre_hook(lambda *arguments: None):
        generate(model)
    assert (report.replayed, "all modules" in report.reason) == (0, True)
    generate(model)
    assert (report.replayed, report.reason) == (NEW_TOKENS - 2, None)


def test_offloading(cuda):
    accelerate = pytest.importorskip("accelerate")

    def call(model):
        inputs = {name: ids.to(cuda) for name, ids in prompt(tiny("Qwen3ForCausalLM")).items()}
        return generate(model, inputs)

    check(lambda: accelerate.cpu_offload(tiny("Qwen3ForCausalLM"), cuda), "offloads", call)


def test_a_model_on_the_cpu():
    assert "not on a CUDA GPU" in nk.cudagraph(tiny("Qwen3ForCausalLM")).reason
    check(lambda: tiny("Qwen3ForCausalLM"), "the model is on cpu")


CHANGES = {
    "a setting": lambda model: setattr(model.model.norm, "variance_epsilon", 10.0),
    "a weight's memory": lambda model: setattr(
        model.lm_head.weight, "data", model.lm_head.weight.flip(0)
    ),
    "a class": lambda model: setattr(model.model.norm, "__class__", nn.Tanh),
    "a hook": lambda model: model.model.norm.register_forward_hook(lambda module, args, y: -y),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_the_middle_of_a_call(change, device):
    """The step that had already started is taken back, recurrent states and all."""

    def call(model):
        def processor(ids, scores):
            if ids.shape[1] == 12:
                change(model)
            return scores

        return generate(model, logits_processor=[processor])

    model = tiny("Qwen3NextForCausalLM", device)
    report = nk.cudagraph(model)
    assert_same(call(model), call(tiny("Qwen3NextForCausalLM", device)))
    assert 4 <= report.replayed < NEW_TOKENS - 2


def test_a_class_that_gets_another_forward_in_the_middle_of_a_call(device):
    def call(model):
        with pytest.MonkeyPatch.context() as patcher:

            def processor(ids, scores):
                if ids.shape[1] == 12:
                    patcher.setattr(type(model.model.norm), "forward", nn.Tanh.forward)
                return scores

            return generate(model, logits_processor=[processor])

    model = tiny("Qwen3ForCausalLM", device)
    expected, report = call(model), nk.cudagraph(model)
    assert_same(call(model), expected)
    assert report.replayed == NEW_TOKENS - 3


def test_a_cache_that_is_changed_in_the_middle_of_a_call(device):
    def call(model):
        cache = transformers.DynamicCache(config=model.config)

        def processor(ids, scores):
            if ids.shape[1] == 12:
                cache.reorder_cache(torch.tensor([1, 0], device=device))
            return scores

        return generate(model, logits_processor=[processor], **{CACHE: cache})

    model = tiny("Qwen3NextForCausalLM", device)
    expected, report = call(model), nk.cudagraph(model)
    assert_same(call(model), expected)
    assert report.replayed == NEW_TOKENS - 2
