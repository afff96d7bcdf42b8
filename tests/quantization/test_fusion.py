"""The op that makes a layer's input also writes its codes, once for all the layers that read it."""

import copy
import functools
import gc
import io
import weakref
from contextlib import ExitStack, nullcontext

import pytest
import torch
from models import zoo
from models.compare import Launches, randomised
from models.test_host_cost import sdxl_block
from torch import nn

import normkern as nk
from normkern.patching import slots

from .formats import IN, relative_error, uneven


def quantized_twins(model, format):
    """The second has a patched norm wherever the first has, but runs its blocks as written."""
    fused = randomised(model)
    unfused = copy.deepcopy(fused)
    for each in (fused, unfused):
        nk.quantize_model(each, format, weight_only=False)
    for module in unfused.modules():
        if module._modules:
            slots.remove(module)
    return fused, unfused


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_decoder_layer_quantises_only_the_attentions_result(mode, format, device):
    fused, unfused = quantized_twins(zoo.qwen3().to(device, torch.bfloat16), format)
    with mode(), Launches() as seen:
        logits = zoo.run_text(fused)
    layers = zoo.TEXT["num_hidden_layers"]
    counts = {name: count / layers for name, count in seen.counts.items() if "quant" in name}
    counts.pop("quantized_linear", None)
    assert counts == {"rmsnorm_quant": 2, "act_and_mul_quant": 1, "quantize": 1}
    assert torch.equal(logits, zoo.run_text(unfused))


def test_a_hook_gets_ordinary_rows(fp8, device):
    fused, unfused = quantized_twins(zoo.llama().to(device, torch.bfloat16), fp8)
    for name in ("self_attn.k_proj", "mlp", "mlp.down_proj"):
        inputs = []
        for model in (fused, unfused):
            module = model.model.layers[0].get_submodule(name)
            with module.register_forward_pre_hook(lambda _, args, to=inputs: to.append(args[0])):
                zoo.run_text(model)
        assert type(inputs[0]) is torch.Tensor and torch.equal(*inputs)


class Reader(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.first, self.second = nn.Linear(IN, IN), nn.Linear(IN, IN)

    def forward(self, x):
        y = self.first(x)
        self.write(x)
        return y + self.second(x)


class Block(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.norm, self.reader = nn.RMSNorm(IN, 1e-6), Reader(write)

    def forward(self, x):
        return self.reader(self.norm(x))


WRITES = {
    "view": lambda x: x[0].neg_(),
    "our own op": lambda x: nk.layernorm(x, out=x),
    "assigned data": lambda x: setattr(x, "data", -x),
    "data": lambda x: x.data.neg_(),
    "another dtype": lambda x: x.view(torch.int16).data.zero_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_rows_that_other_code_gets_are_quantised_by_each_layer(mode, write, fp8, device):
    blocks = nn.Sequential(Block(WRITES[write]), Block(WRITES[write]))
    fused, unfused = quantized_twins(blocks.to(device, torch.bfloat16), fp8)
    x = uneven(5, IN, device=device)
    with mode(), Launches() as seen:
        result = fused(x)
    assert torch.equal(result, unfused(x))
    assert (seen.counts["rmsnorm_quant"], seen.counts["quantize"]) == (2, 4)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(IN, IN), nn.Linear(IN, IN)
        self.between = nn.Identity()
        self.option = None

    def forward(self, x):
        if self.option is not None:
            self.option(self, [x])
        return self.first(x) + self.second(self.between(x))


class Aliasing(Twice):
    def forward(self, x):
        y, alias = self.first(x), x
        for _ in range(2):
            alias, other = alias[None], alias
        other.data.neg_()
        return y + self.second(x)


class Comprehending(Twice):
    def forward(self, x):
        y = self.first(x)
        return y + sum(x.data.neg_() for _ in range(1)) + self.second(x)


class Returning(Twice):
    def forward(self, x):
        y = self.first(x)
        self.between(x).data.neg_()
        return y + self.second(x)


def negating(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        args[1].data.neg_()
        return forward(*args, **kwargs)

    return wrapper


class Decorated(Twice):
    forward = negating(Twice.forward)


def with_a_factor(forward):
    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        return forward(self, -2, *args, **kwargs)

    return wrapper


class Shifted(Twice):
    @with_a_factor
    def forward(self, factor, x):
        x.mul_(-factor * 2)
        return self.first(x) + self.second(x)


class WithOut(Twice):
    def forward(self, x):
        y = self.first(x)
        nn.functional.linear(y, self.second.weight.clone(), out=x)
        return y + self.second(x)


class Lazy(Twice):
    def forward(self, x):
        if self.option is None:
            self.option = nn.ReLU(inplace=True)
        self.option(x)
        return self.first(x) + self.second(x)


class LazyInAMethod(Twice):
    def build(self):
        self.add_module("between", nn.ReLU(inplace=True))

    def forward(self, x):
        self.build()
        return self.first(x) + self.second(self.between(x))


def build(module):
    module.between = nn.ReLU(inplace=True)


class LazyInAFunction(Twice):
    def forward(self, x):
        build(self)
        return self.first(x) + self.second(self.between(x))


class SwitchingBack(Twice):
    def forward(self, x):
        y = self.first(x)
        self.option = True
        if self.option:
            x.data.neg_()
        self.option = None
        return y + self.second(x)


class Negator:
    def __radd__(self, x):
        return x.data.neg_()


class WithAnOperator(Twice):
    def forward(self, x):
        return self.first(x) + (x + Negator()) + self.second(x)


class WritingBlock(Block):
    def forward(self, x):
        x = self.norm(x)
        x.data.neg_()
        return self.reader(x)


def twins_with(reader, block, format, device):
    blocks = nn.Sequential(block(None), block(None))
    for each in blocks:
        each.reader = reader()
    return quantized_twins(blocks.to(device, torch.bfloat16), format)


@pytest.mark.parametrize(
    ("reader", "block"),
    [(each, Block) for each in (Aliasing, Comprehending, Returning, Decorated)]
    + [(each, Block) for each in (Shifted, WithOut, WithAnOperator)]
    + [(each, Block) for each in (Lazy, LazyInAMethod, LazyInAFunction, SwitchingBack)]
    + [(Twice, WritingBlock)],
)
def test_a_forward_may_write_through_data(reader, block, fp8, device):
    fused, unfused = twins_with(reader, block, fp8, device)
    x = uneven(5, IN, device=device)
    assert torch.equal(fused(x), unfused(x))


def negate(module, args):
    args[0].data.neg_()


class Negating(nn.Module):
    def forward(self, x):
        negate(self, [x])
        return x


def hook_every_module(reader):
    def hook(module, args):
        return negate(module, args) if module is reader.between else None

    return nn.modules.module.register_module_forward_pre_hook(hook)


CHANGES = {
    "a hook on the module": lambda reader: reader.register_forward_pre_hook(negate),
    "a hook on a layer": lambda reader: reader.first.register_forward_pre_hook(negate),
    "a hook in between": lambda reader: reader.between.register_forward_pre_hook(negate),
    "a hook on every module": hook_every_module,
    "another forward": lambda reader: setattr(reader.between, "forward", Negating().forward),
    "an option": lambda reader: setattr(reader, "option", negate),
    "another module": lambda reader: setattr(reader, "between", Negating()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_code_that_is_added_later_may_write_through_data(change, fp8, device):
    fused, unfused = twins_with(Twice, Block, fp8, device)
    x = uneven(5, IN, device=device)
    with Launches() as seen:
        before = fused(x)
    assert (seen.counts["rmsnorm_quant"], seen.counts["quantize"]) == (2, 0)
    with ExitStack() as hooks:
        for model in (fused, unfused):
            hooks.enter_context(CHANGES[change](model[0].reader) or nullcontext())
        assert torch.equal(fused(x), unfused(x)) and not torch.equal(fused(x), before)


def test_a_hook_on_an_mlp_may_write_through_numpy():
    fused, unfused = quantized_twins(zoo.llama().bfloat16(), nk.FP8())
    for model in (fused, unfused):
        mlp = model.model.layers[0].mlp
        mlp.register_forward_pre_hook(lambda _, args: args[0].view(torch.int16).numpy().fill(0))
    assert torch.equal(zoo.run_text(fused), zoo.run_text(unfused))


class OnTwoStreams(Twice):
    def forward(self, x):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            y = self.first(x)
        z = self.second(x)
        main.wait_stream(side)
        return y + z


def test_each_stream_has_its_own_codes(fp8, cuda):
    fused, unfused = twins_with(OnTwoStreams, Block, fp8, cuda)
    x = uneven(5, IN, device=cuda)
    with Launches() as seen:
        result = fused(x)
    assert (seen.counts["rmsnorm_quant"], seen.counts["quantize"]) == (2, 2)
    assert torch.equal(result, unfused(x))


def test_nothing_writes_codes_for_weight_only_layers(fp8, device):
    model = zoo.qwen3().to(device, torch.bfloat16)
    nk.quantize_model(model, fp8, weight_only=True)
    with Launches() as seen:
        zoo.run_text(model)
    assert [name for name in seen.counts if "quant" in name] == ["quantized_linear"]


class Recurrent(Block):
    def forward(self, x):
        for _ in range(4):
            x = self.reader(self.norm(x))
        return x


def test_rows_are_freed_when_the_model_drops_them(fp8, device):
    earlier, alive = [], []

    def watch(rows):
        alive.append(sum(reference() is not None for reference in earlier))
        earlier.append(weakref.ref(rows))

    blocks = nn.Sequential(Recurrent(watch), Recurrent(watch))
    fused, _ = quantized_twins(blocks.to(device, torch.bfloat16), fp8)
    with Launches() as seen:
        fused(uneven(5, IN, device=device))
    assert seen.counts["rmsnorm_quant"] == 8
    assert alive == [0] * 8


def test_gradients_pass_through_a_patched_block(fp8, device):
    twins = quantized_twins(zoo.llama().to(device), fp8)
    with torch.enable_grad():
        for model in twins:
            zoo.run_text(model).square().sum().backward()
    fused, unfused = (model.model.embed_tokens.weight.grad for model in twins)
    # A last bit that differs between the two can change a code, which costs less than FP8 itself.
    assert relative_error(fused, unfused) < 0.027


def test_a_block_with_processors_and_optional_parts(fp8, device):
    block, args, kwargs = sdxl_block()
    fused, unfused = quantized_twins(block.to(device, torch.bfloat16), fp8)
    x, text = (each.to(device, torch.bfloat16) for each in (*args, *kwargs.values()))
    with Launches() as seen:
        result = fused(x, encoder_hidden_states=text)
    # Of the ten layers, five read a norm's result, and two share a launch on the text.
    assert (seen.counts["layernorm_quant"], seen.counts["quantize"]) == (3, 4)
    assert torch.equal(result, unfused(x, encoder_hidden_states=text))


def test_a_diffusion_block(fp8, device):
    fused, unfused = quantized_twins(zoo.ltx_video().to(device, torch.bfloat16), fp8)
    with Launches() as seen:
        result = zoo.run_ltx_video(fused)
    assert seen.counts["rmsnorm_quant"] > 0
    assert torch.equal(result, zoo.run_ltx_video(unfused))


class WithAnExtraLoss(Twice):
    def __init__(self):
        super().__init__()
        self.between = nn.Conv1d(5, 5, 1)  # It saves the rows for its gradient.

    def forward(self, x):
        self.extra_loss = self.between(x).sum()
        return self.first(x) + self.second(x)


@torch.enable_grad()
def test_rows_that_a_graph_has_saved_do_not_keep_their_model_alive(fp8, device):
    fused, _ = twins_with(WithAnExtraLoss, Block, fp8, device)
    with Launches() as seen:
        result = fused(uneven(1, 5, IN, device=device))
    assert seen.counts["quantize"] == len(fused)
    block = weakref.ref(fused[0])
    del fused
    gc.collect()
    assert block() is None and result.requires_grad


@torch.enable_grad()
def test_saved_rows_can_go_to_a_file(fp8, device):
    def pack(tensor):
        torch.save(tensor, file := io.BytesIO())
        return file.getvalue()

    x, gradients = uneven(1, 5, IN, device=device), []
    for model in twins_with(WithAnExtraLoss, Block, fp8, device):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda b: torch.load(io.BytesIO(b))):
            model(x)
        reader = model[0].reader
        gradients += torch.autograd.grad(reader.extra_loss, reader.between.weight)
    assert torch.equal(*gradients)
