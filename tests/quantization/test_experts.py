"""Stacked experts in each format, against the stock module with the values that they store."""

import copy
import functools
import io
import itertools
import pickle

import pytest
import torch
import transformers
from accelerate import init_empty_weights, load_checkpoint_in_model
from models.compare import Launches
from models.routing import EXPERTS, Loop, experts_of, routed
from models.test_host_cost import python_calls
from models.tiny import mixtures
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import initialization

import normkern as nk
from benchmarks.models import configs
from normkern.quantization.experts import QuantizedExperts

from .formats import (
    WEIGHT_FORMATS,
    assert_same_state,
    decoded_twin,
    relative_error,
    stored_stack,
    stored_weight,
)
from .test_model import interrupted_at, training_losses

pytestmark = pytest.mark.filterwarnings("ignore")

F32, BF16 = torch.float32, torch.bfloat16
PATH = "model.layers.0.mlp.experts"


@pytest.fixture(params=WEIGHT_FORMATS)
def format(request):
    return WEIGHT_FORMATS[request.param]


@functools.cache
def _wide(name):
    """Every format divides its sizes, and its experts differ in scale."""
    with pytest.MonkeyPatch.context() as patch:
        size = "moe_intermediate_size" if name == "qwen3_moe" else "intermediate_size"
        patch.setitem(mixtures.CHANGES, name, {size: 256})
        experts = experts_of(name, dtype=F32)
    for weight in (experts.gate_up_proj, experts.down_proj):
        weight.data *= 2.0 ** -torch.arange(EXPERTS).view(-1, 1, 1)
    return experts


def quantized(format, name="gpt_oss", device="cpu", dtype=F32):
    """The quantised module and its twin."""
    stock = copy.deepcopy(_wide(name)).to(device, dtype)
    module = copy.deepcopy(stock)
    report = nk.quantize_model(module, format)
    assert type(module) is QuantizedExperts and report.experts == {"": EXPERTS}
    return module, decoded_twin(stock, module, report, format)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_results_and_gradients_are_those_of_the_stored_values(name, format, device):
    module, twin = quantized(format, name, device)
    found = []
    for each in (module, twin):
        x, index, weights = routed(device=device, dtype=F32)
        wanted = [x.requires_grad_(), weights.requires_grad_()]
        wanted += [bias for name, bias in each.named_parameters() if "bias" in name]
        with torch.enable_grad():
            y = each(x, index, weights)
            found.append([y, *torch.autograd.grad(y.square().sum(), wanted)])
    for ours, theirs in zip(*found, strict=True):
        assert relative_error(ours, theirs) < 1e-5
    inputs = routed(device=device)
    y = module.bfloat16()(*inputs)
    assert y.dtype == BF16 and relative_error(y, found[1][0]) < 2**-6


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_each_expert_is_stored_as_a_linear_layer_would_be(name, format, device):
    module, _ = quantized(format, name, device)
    stock = _wide(name)
    for projection in ("gate_up", "down"):
        weights = getattr(stock, f"{projection}_proj").to(device)
        stored = stored_stack(module.state_dict(), projection, format)
        for actual, weight in zip(stored, weights.mT if stock.is_transposed else weights):
            linear = nn.Linear(*weight.shape[::-1], bias=False, device=device)
            linear.weight.copy_(weight)
            layer = nk.QuantizedLinear(linear, format, weight_only=True)
            assert torch.equal(actual, stored_weight(layer.state_dict(), format))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_the_width_of_gpt_oss(name, device):
    config = transformers.GptOssConfig(intermediate_size=96, num_local_experts=EXPERTS)
    stock = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config).to(device)
    for parameter in stock.parameters():
        parameter.normal_(std=0.05)
    module, format = copy.deepcopy(stock), WEIGHT_FORMATS[name]
    twin = decoded_twin(stock, module, nk.quantize_model(module, format), format)
    _, index, weights = routed(device=device, dtype=F32)
    x = 2 * torch.randn(len(index), 2880, device=device)
    assert relative_error(module(x, index, weights), twin(x, index, weights)) < 1e-5
    assert relative_error(module(x, index, weights), stock(x, index, weights)) < 0.3


def test_its_codes_and_its_gate_are_arguments_of_the_op(format):
    module, _ = quantized(format)
    inputs, stacks = routed(dtype=F32), map(module.quantized, ("gate_up", "down"))
    biases = {"gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias}
    actual = nk.routed_experts(*inputs, *stacks, **biases, **module.gating)
    assert torch.equal(actual, module(*inputs))


def test_the_entries_of_a_state_dict():
    shapes = {
        "fp8": {"codes": 128, "scale": 1},
        "fp8_groups": {"codes": 128, "scale": 1},
        "mxfp8": {"codes": 128, "block_scale": 4},
        "nvfp4": {"codes": 64, "scale": 1, "block_scale": 8},
        "mxfp4": {"codes": 64, "block_scale": 4},
    }
    for name, widths in shapes.items():
        state = quantized(WEIGHT_FORMATS[name])[0].state_dict()
        first = {k: (v.dtype, v.shape) for k, v in state.items() if k.startswith("gate_up")}
        assert first.pop("gate_up_proj_bias") == (F32, (EXPERTS, 512))
        assert first == {
            f"gate_up_{part}": (F32 if part == "scale" else torch.uint8, (EXPERTS, 512, width))
            for part, width in widths.items()
        }


def test_copies_and_casts_keep_the_codes(format, device):
    module, _ = quantized(format, device=device)
    inputs, file = routed(device=device, dtype=F32), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    copies = torch.load(file, weights_only=False), pickle.loads(pickle.dumps(module))
    for other in (*copies, copy.deepcopy(module).cpu().to(device)):
        assert torch.equal(other(*inputs), module(*inputs))
    buffers = {name: each.clone() for name, each in module.named_buffers()}
    for cast, dtype in ((module.half, torch.half), (lambda: module.type(BF16), BF16)):
        cast()
        assert module.dtype == module.down_proj.dtype == module.down_proj_bias.dtype == dtype
        assert_same_state({k: v.to(device) for k, v in module.named_buffers()}, buffers)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("loader", ["assign", "copy", "accelerate"])
def test_a_saved_model_loads_into_an_empty_one(name, loader, device, tmp_path):
    tiny, file = mixtures.build(name), str(tmp_path / "model.safetensors")
    model = tiny.model.to(device, BF16)
    nk.quantize_model(model, nk.NVFP4())
    save_file(model.state_dict(), file, metadata={"format": "pt"})
    with init_empty_weights():
        other = type(model)(model.config).eval().to(F32 if loader == "assign" else BF16)
    assert nk.quantize_model(other, nk.NVFP4()).experts
    if loader == "accelerate":
        load_checkpoint_in_model(other, file, device_map={"": "cpu"})
    else:
        other = other if loader == "assign" else other.to_empty(device="cpu")
        other.load_state_dict(load_file(file), assign=loader == "assign")
    other.model.rotary_emb = model.model.rotary_emb
    assert other.get_submodule(PATH).gate_up_proj.dtype == BF16
    assert torch.equal(tiny.run(other.to(device))[0], tiny.run(model)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_router_may_have_a_dtype_of_its_own(dtype, device):
    module, twin = quantized(nk.FP8(), "qwen3_moe", device, BF16)
    x, index, weights = routed(device=device, dtype=BF16)
    actual, expected = (each(x, index, weights.to(dtype)) for each in (module, twin))
    # The twin's weights are rounded to bf16, as are both modules' products.
    assert actual.dtype == expected.dtype and relative_error(actual, expected) < 2**-6


@pytest.mark.parametrize("offload_state_dict", [False, True])
def test_accelerates_dtype_is_not_that_of_the_scales(format, offload_state_dict, tmp_path):
    module, file = quantized(format, dtype=BF16)[0], str(tmp_path / "model.safetensors")
    save_file(module.state_dict(), file, metadata={"format": "pt"})
    other = quantized(format, dtype=BF16 if offload_state_dict else F32)[0].to("meta")
    options = {"dtype": BF16, "offload_state_dict": offload_state_dict}
    load_checkpoint_in_model(other, file, device_map={"": "cpu"}, **options)
    assert_same_state(other.state_dict(), module.state_dict())
    inputs = routed(dtype=BF16)
    assert other.down_proj.dtype == BF16 and torch.equal(other(*inputs), module(*inputs))
    assert type(other._buffers) is dict


def test_a_state_dict_of_another_format_is_refused(format):
    module, twin = quantized(format)
    before = copy.deepcopy(module.state_dict())
    others = [quantized(each)[0].state_dict() for each in WEIGHT_FORMATS.values() if each != format]
    others += [{"down_proj": twin.down_proj.to(torch.float8_e4m3fn)}]
    for other in (*others, {"down_proj": twin.down_proj.mT}):
        with pytest.raises(RuntimeError, match="but the state dict is not"):
            module.load_state_dict(other, strict=False)
        assert_same_state(module.state_dict(), before)


@pytest.mark.parametrize("is_empty", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_that_were_saved_in_16_bits_stay_so(name, is_empty):
    """0.1.0 quantised no experts, and its state dicts have to load whole."""
    tiny = mixtures.build(name)
    saved, other = tiny.model.bfloat16(), copy.deepcopy(tiny.model)
    nk.quantize_model(saved, nk.FP8(), skip=["*.experts"])
    assert nk.quantize_model(other.to("meta") if is_empty else other, nk.FP8()).experts
    entries = list(saved.state_dict().items())
    for shard in (entries[::2], entries[1::2]):
        other.load_state_dict(dict(shard), strict=False, assign=is_empty)
    other.model.rotary_emb = saved.model.rotary_emb
    assert type(other.get_submodule(PATH)) is type(saved.get_submodule(PATH))
    assert PATH in nk.patch(other).patched
    assert torch.equal(tiny.run(other)[0], tiny.run(saved)[0])


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_weights_keep_their_names_and_their_layout(name, format, device):
    module, twin = quantized(format, name, device)
    for key in ("gate_up_proj", "down_proj"):
        ours, theirs = getattr(module, key), getattr(twin, key)
        assert (ours.dtype, ours.shape, ours.device) == (theirs.dtype, theirs.shape, theirs.device)
        torch.testing.assert_close(ours[1] + 0, theirs[1], rtol=1e-6, atol=0)
    with pytest.raises(AttributeError):
        module.act_fn  # noqa: B018


def test_a_write_quantises_the_experts_that_it_changes(format, device):
    module, twin = quantized(format, device=device)
    before = copy.deepcopy(module.state_dict())
    for each in (module, twin):
        each.down_proj[2].neg_()
        each.gate_up_proj.data = each.gate_up_proj / 2
    for name in before:
        if name.startswith("down"):
            assert torch.equal(module.state_dict()[name][:2], before[name][:2])
    inputs = routed(device=device, dtype=F32)
    assert relative_error(module(*inputs), twin(*inputs)) < 1e-5
    with pytest.raises(ValueError, match=r"shape \[4, 256, 128\]"):
        module.down_proj = twin.down_proj.mT


@pytest.mark.parametrize("how", ["compiled", "read before a cast", "read before it was replaced"])
def test_no_write_is_lost(how, device):
    module, _ = quantized(nk.MXFP4(), device=device)
    old, expected = module.down_proj, module.down_proj / 2
    if how == "compiled":
        torch.compiler.reset()
        torch.compile(lambda: module.down_proj.div_(2), backend="aot_eager")()
    elif how == "read before a cast":
        module.to("cpu", BF16)
        old.div_(2)
    else:
        module.down_proj = expected
        with pytest.raises(RuntimeError, match="Read the layer's weight again"):
            old.div_(2)
    assert torch.equal(module.down_proj.to(expected), expected)


def test_transformers_can_initialise_and_switch_a_quantised_model(device):
    tiny = mixtures.build("qwen3_moe")
    model = tiny.model.to(device)
    nk.quantize_model(model, nk.MXFP4())
    expected, experts = tiny.run(model)[0], model.get_submodule(PATH)
    model._init_weights(experts)
    for path in ("eager", "batched_mm", "grouped_mm"):
        model.set_experts_implementation(path)
        assert torch.equal(tiny.run(model)[0], expected)
    with Launches() as seen:
        model.generate(tiny.arguments(model)["input_ids"], min_new_tokens=3, max_new_tokens=3)
    assert seen.counts["routed_experts"] == 6 and model.dtype == F32
    initialization.normal_(experts.gate_up_proj, std=3.0)
    assert 2.8 < experts.gate_up_proj.std() < 3.2


def test_autocast_multiplies_in_its_own_dtype(device):
    module, _ = quantized(nk.MXFP4(), device=device, dtype=BF16)
    x, index, weights = routed(device=device)
    with torch.autocast(device.type, torch.float16):
        actual = module(x.float(), index, weights)
    expected = module.float()(x.half(), index, weights.float())
    assert actual.dtype == F32 and torch.equal(actual, expected.float())


def test_any_module_that_computes_experts_is_quantised_and_keeps_its_hooks_and_keywords():
    stock = Loop()
    module, calls = copy.deepcopy(stock), []
    module.register_forward_hook(lambda *_: calls.append(None))
    nk.patch(module)
    assert nk.quantize_model(module, nk.FP8()).experts
    stock.first.copy_(module.first)
    stock.second.copy_(module.second)
    x, index, weights = routed(dtype=F32)
    actual = module(x, shares=weights, chosen=index)
    assert relative_error(actual, stock(x, index, weights)) < 1e-5 and len(calls) == 1
    with pytest.raises(TypeError, match="takes rows, chosen, shares"):
        module(x, index, top_k_weights=weights)


class Flattens(Loop):
    def forward(self, rows, chosen, shares):
        return Loop.forward(self, rows.flatten(0, -2), chosen, shares).view_as(rows)


def test_experts_that_take_more_than_the_op_does_are_only_patched():
    module = Flattens()
    (x, *routing), stock = routed(dtype=F32), copy.deepcopy(module)
    report = nk.quantize_model(module, nk.FP8())
    assert "batches of tokens" in report.skipped[""] and "routed" in report.patch.patched[""]
    batch = x.view(2, 12, -1)
    assert torch.equal(module(batch, *routing), stock(batch, *routing))


def tie(model):
    model.model.layers[1].mlp.experts.down_proj = model.get_submodule(PATH).down_proj


def adapt(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[], target_parameters=["mlp.experts.down_proj"])
    peft.inject_adapter_in_model(config, model)


LEFT = {
    "tied to another": tie,
    "has an adapter": adapt,
    "replaced its forward": lambda m: setattr(m.get_submodule(PATH), "forward", lambda x, *_: x),
    "self.act_fn": lambda m: m.get_submodule(PATH).act_fn.register_forward_hook(lambda *_: None),
    "its weight is in torch.float64": lambda m: m.get_submodule(PATH).double(),
    "other tensors": lambda m: m.get_submodule(PATH).register_buffer("seen", torch.zeros(())),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_cannot_be_taken_is_reported(reason):
    model = mixtures.build("qwen3_moe").model
    LEFT[reason](model)
    report = nk.quantize_model(model, nk.FP8())
    assert any(reason in why for name, why in report.skipped.items() if name.startswith(PATH))
    assert not any(name.startswith(PATH) for name in report.experts)


def test_the_report():
    model = mixtures.build("qwen3_moe").model
    sizes = {name: each.numel() for name, each in model.named_parameters()}
    misfit = nk.quantize_model(copy.deepcopy(model), nk.FP8(group_size=128))
    assert "multiple of 128" in misfit.skipped[PATH] and PATH in misfit.patch.patched

    report = nk.quantize_model(model, nk.FP8(), skip=["*.1.mlp"])
    assert report.experts == {PATH: EXPERTS} and PATH not in report.quantized
    assert report.skipped["model.layers.1.mlp.experts"] == "it matches skip"
    left = sum(size for name, size in sizes.items() if "_proj" not in name or "1.mlp" in name)
    assert report.unquantized_share == pytest.approx(left / sum(sizes.values()))
    assert "8 layers and 4 experts" in str(report) and "4 experts in FP8(), weight-only" in str(
        report
    )
    assert f"{report.unquantized_share:.1%} of the weights are still in 16 bits" in str(report)
    assert len(nk.quantize_model(model, nk.FP8()).experts) == 2 and not report.weight_only


def test_a_model_with_only_its_experts_quantised_has_no_way_back():
    model = mixtures.build("qwen3_moe").model
    nk.quantize_model(model, nk.NVFP4(), skip=["*.self_attn"])
    with pytest.raises(ValueError, match="cannot be unpatched"):
        nk.unpatch(model)
    with pytest.raises(ValueError, match=r"already in NVFP4\(\)"):
        nk.quantize_model(model, nk.FP8())


@pytest.mark.parametrize("is_patched", [False, True])
def test_nothing_is_lost_wherever_it_is_interrupted(is_patched):
    stock = nn.ModuleList([Loop(), Loop()])
    if is_patched:
        nk.patch(stock)
    whole, inputs = copy.deepcopy(stock), routed(2, dtype=F32)
    nk.quantize_model(whole, nk.FP8())
    answers = [[each(*inputs) for each in pair] for pair in zip(stock, whole)]
    for step in itertools.count(is_patched, 2):
        model = copy.deepcopy(stock)
        if not interrupted_at(step, functools.partial(nk.quantize_model, model, nk.FP8())):
            break
        for module, either in zip(model, answers):
            assert min(relative_error(module(*inputs), each) for each in either) < 1e-5, step
        nk.quantize_model(model, nk.FP8())
        assert_same_state(model.state_dict(), whole.state_dict())
    assert step > 100


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_lora_on_the_attention_trains(name, device):
    peft = pytest.importorskip("peft")
    tiny = mixtures.build(name)
    model, tokens = tiny.model.to(device, BF16), tiny.arguments(tiny.model)["input_ids"].to(device)
    nk.quantize_model(model, nk.NVFP4())
    model.gradient_checkpointing_enable()
    # In the first block, so that the gradient has to pass through both blocks' experts.
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], layers_to_transform=[0])
    model = peft.get_peft_model(model, config).train()
    losses = training_losses(model, tokens)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_one_compiled_graph_serves_every_length(name, device):
    module, _ = quantized(WEIGHT_FORMATS[name], device=device)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 70):
            inputs = routed(tokens, device=device, dtype=F32)
            assert torch.equal(compiled(*inputs), module(*inputs))


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_cuda_graph_follows_the_routing(tokens, format, cuda):
    module, twin = quantized(format, device=cuda, dtype=BF16)
    inputs, graph = routed(tokens, device=cuda), torch.cuda.CUDAGraph()
    module(*inputs)
    with torch.cuda.graph(graph):
        y = module(*inputs)
    for held, new in zip(inputs, routed(tokens, device=cuda, seed=5)):
        held.copy_(new)
    graph.replay()
    assert torch.equal(y, module(*inputs)) and relative_error(y, twin(*inputs)) < 2**-6


def test_the_work_needs_the_memory_of_one_module(format, cuda):
    config = transformers.Qwen3MoeConfig(num_experts=64, num_experts_per_tok=8)
    with cuda:
        stock = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config).bfloat16()
    for weight in stock.parameters():
        weight.normal_()
    model = nn.ModuleList([stock, copy.deepcopy(stock), copy.deepcopy(stock)])
    del weight
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    report = nk.quantize_model(model, format)
    assert torch.cuda.max_memory_allocated() - before < report.bytes_after / 3 + 2**28
    assert torch.cuda.memory_allocated() - before < report.bytes_after - report.bytes_before + 2**25


def test_a_call_makes_fewer_python_calls_than_the_stock_one():
    module, twin = quantized(nk.NVFP4())
    inputs = routed(1, dtype=F32)
    (ours, launches), (theirs, _) = (python_calls(each, *inputs) for each in (module, twin))
    print(f"\n{ours} Python calls, and {theirs} in the stock module")
    assert launches == 1 and ours <= 6 < theirs


@pytest.mark.parametrize(
    ("sizes", "changes", "format", "in_16_bits", "at_most"),
    [
        (configs.QWEN3_30B_A3B, {"num_hidden_layers": 48}, nk.NVFP4(), 56.9, 18),
        (
            configs.GPT_OSS_20B,
            {"num_hidden_layers": 36, "num_local_experts": 128},
            nk.MXFP4(),
            217.6,
            62,
        ),
    ],
    ids=["Qwen3-30B-A3B", "gpt-oss-120b"],
)
def test_the_size_in_gib(sizes, changes, format, in_16_bits, at_most):
    sizes = sizes | changes
    config = transformers.AutoConfig.for_model(sizes.pop("family"), **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    report = nk.quantize_model(model, format)
    stored = sum(each.nbytes for each in model.state_dict().values())
    print(f"\n{report}")
    assert report.bytes_before / 2**30 == pytest.approx(in_16_bits, abs=0.05)
    assert stored == pytest.approx(report.bytes_after, rel=1e-3) and stored <= at_most * 2**30
    assert len(report.experts) == config.num_hidden_layers and report.unquantized_share < 0.03
