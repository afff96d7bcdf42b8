"""`quantize_model`: what it chooses, what it reports, and how it fails."""

import copy
import functools
import gc
import itertools
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from models import zoo
from torch import nn

import normkern as nk
from normkern import patching
from normkern.models import quantize as quantizing
from normkern.models.report import describe
from normkern.quantization.recipes import Recipe

from .formats import IN, assert_same_state, linear, relative_error, uneven

PROJECTIONS = [f"self_attn.{each}_proj" for each in "qkvo"]
PROJECTIONS += [f"mlp.{each}_proj" for each in ("gate", "up", "down")]


def layers_of(model):
    return [name for name, each in model.named_modules() if isinstance(each, nk.QuantizedLinear)]


def outline_of(model):
    return [(name, type(each), sorted(vars(each))) for name, each in model.named_modules()]


def test_the_report():
    model = zoo.qwen3().bfloat16()
    before = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    report = nk.quantize_model(model, nk.FP8())
    expected = [f"model.layers.{index}.{name}" for index in (0, 1) for name in PROJECTIONS]
    assert report.quantized == layers_of(model) == expected
    assert report.skipped == {
        "model.embed_tokens": "Embedding is not an nn.Linear",
        "lm_head": "it is an output head",
    }
    layers = [model.get_submodule(name) for name in expected]
    saved = sum((each.in_features - 4) * each.out_features for each in layers)
    assert (report.bytes_before, report.bytes_after) == (before, before - saved)
    assert "model.norm" in report.patch.patched
    assert str(report).splitlines()[:3] == [
        "normkern quantised 14 layers and skipped 2: 0.7 MiB of weights became 0.4 MiB",
        "18.4% of the weights are still in 16 bits or more",
        "changed   14  model.layers.*.self_attn.q_proj, ...  FP8(), with quantised inputs",
    ]
    assert str(report.patch) in str(report)


def test_skip_takes_layers_and_all_that_is_in_a_module():
    model = zoo.qwen3()
    report = nk.quantize_model(model, nk.FP8(), skip=["*.layers.0", "*.self_attn", "*.up_*"])
    assert layers_of(model) == ["model.layers.1.mlp.gate_proj", "model.layers.1.mlp.down_proj"]
    assert report.skipped["model.layers.0.mlp.down_proj"] == "it matches skip"
    assert len(nk.quantize_model(model, nk.FP8(), skip="*.up_*").quantized) == 12


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_plain_module_keeps_the_layers_that_would_break():
    names = "first tied twin wrapped pruned head router"
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in names.split()})
    model.update({"narrow": nn.Linear(24, 64), "short": nn.Linear(64, 8)})
    model.update({"subclass": Doubling(64, 64), "wide": nn.Linear(64, 64).double()})
    model.update({"moe": nn.ModuleDict({"gate": nn.Linear(64, 16)})})
    model.update({"mlp": nn.ModuleDict({"gate": nn.Linear(64, 128)}), "again": model.first})
    model.twin.weight = model.tied.weight
    model.wrapped.forward = torch.relu
    model.pruned.register_buffer("weight_mask", torch.ones(64, 64))
    report = nk.quantize_model(model, nk.FP8())
    assert report.quantized == ["first", "mlp.gate"] and model.again is model.first
    assert report.skipped == {
        "tied": "its weight is tied to another",
        "twin": "its weight is tied to another",
        "wrapped": "something else has replaced its forward",
        "pruned": "it has other tensors than a weight and a bias",
        "head": "it is an output head",
        "router": "it routes to experts",
        "narrow": "FP8() needs in_features to be a multiple of 16",
        "short": "FP8() needs out_features to be a multiple of 16",
        "subclass": "Doubling may compute something other than nn.Linear does",
        "wide": "its weight is in torch.float64",
        "moe.gate": "it routes to experts",
    }


def test_a_pipeline_keeps_its_conditioning_and_its_autoencoder():
    vae = pytest.importorskip("diffusers").AutoencoderKL()
    parts = {"transformer": zoo.flux(), "text_encoder": zoo.t5_encoder(), "vae": vae, "none": None}
    report = nk.quantize_model(SimpleNamespace(components=parts), nk.FP8())
    assert (len(layers_of(parts["transformer"])), len(layers_of(parts["text_encoder"]))) == (17, 6)
    assert not layers_of(vae)
    assert report.skipped.items() >= {
        ("transformer.x_embedder", "it is outside the blocks"),
        ("transformer.transformer_blocks.0.norm1_context.linear", "it computes the conditioning"),
        ("vae.decoder.mid_block.attentions.0.to_q", "it is in an autoencoder"),
    }


def test_hooks_on_a_layer_keep_running():
    layer, x = linear(), uneven(4, IN)
    expected = nk.QuantizedLinear(layer, nk.FP8())(x)
    handle = layer.register_forward_hook(lambda module, arguments, result: -result)
    add_hook_to_module(layer, AlignDevicesHook("cpu"))
    nk.quantize_model(layer, nk.FP8())
    assert torch.equal(layer(x), -expected)
    handle.remove()
    assert torch.equal(copy.deepcopy(layer)(x), expected)


def test_an_offloaded_layer_is_left():
    layer = linear()
    add_hook_to_module(layer, AlignDevicesHook("cpu", offload=True))
    assert nk.quantize_model(layer, nk.FP8()).skipped == {"": "its weight is offloaded"}


def test_it_generates_what_its_forward_predicts(fp8, device):
    model = zoo.qwen3().to(device).eval()
    nk.quantize_model(model, fp8)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(zoo.tokens(device), max_new_tokens=3, **options)
    at_once = model(made.sequences[:, :-1]).logits[:, -3:]
    # A last bit that differs between the two can change a code, which costs less than FP8 itself.
    assert relative_error(torch.stack(made.logits, 1), at_once) < 0.027


def test_a_model_compiles_whole_and_copies(fp8, device):
    model = zoo.qwen3(num_hidden_layers=1).to(device).eval()
    nk.quantize_model(model, fp8)
    expected = zoo.run_text(model)
    torch.compiler.reset()
    twin = copy.deepcopy(model)
    assert torch.equal(zoo.run_text(twin), expected)
    twin.compile(backend="aot_eager", fullgraph=True)
    assert relative_error(zoo.run_text(twin), expected) < 0.027


@pytest.mark.parametrize("quantize_first", [False, True])
def test_an_adapter_runs(quantize_first):
    peft = pytest.importorskip("peft")
    model = zoo.qwen3().eval()
    stock, unadapted = copy.deepcopy(model), zoo.run_text(model)
    if quantize_first:
        nk.quantize_model(model, nk.FP8())
    config = peft.LoraConfig(r=16, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model, stock = (peft.get_peft_model(each, config) for each in (model, stock))
    peft.set_peft_model_state_dict(stock, peft.get_peft_model_state_dict(model))
    report = nk.quantize_model(model, nk.FP8())
    assert len(report.quantized) == 14
    assert list(report.skipped.values()).count("it is part of an adapter") == 8
    expected = zoo.run_text(stock)
    assert relative_error(zoo.run_text(model), expected) < relative_error(unadapted, expected) / 5


def test_each_weight_is_freed_before_the_next_is_encoded(monkeypatch, capsys):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    weights, alive = [weakref.ref(each.weight) for each in model], []
    hold = nk.QuantizedLinear.hold

    def counting(layer, weight):
        if not weight.codes.is_meta:
            alive.append(sum(each() is not None for each in weights))
        hold(layer, weight)

    monkeypatch.setattr(nk.QuantizedLinear, "hold", counting)
    monkeypatch.setattr(quantizing, "_PROGRESS_FROM_BYTES", 4 * 64 * 64 * 4)
    gc.disable()
    try:
        nk.quantize_model(model, nk.FP8())
    finally:
        gc.enable()
    assert alive == [4, 3, 2, 1] and weights[-1]() is None
    assert "normkern: quantising layers: 4/4" in capsys.readouterr().err


def test_peak_memory_is_one_layer_above_the_models(fp8, cuda):
    model = nn.Sequential(*(nn.Linear(2048, 2048, device=cuda) for _ in range(8))).bfloat16()
    nk.QuantizedLinear(model[0], fp8)  # The trial allocates cuBLAS's workspace.
    torch.cuda.reset_peak_memory_stats()
    before, layer_bytes = torch.cuda.memory_allocated(), model[0].weight.nbytes
    nk.quantize_model(model, fp8)
    assert torch.cuda.max_memory_allocated() - before < layer_bytes
    assert before - torch.cuda.memory_allocated() > 3.9 * layer_bytes


def failing_patch(monkeypatch):
    patch = patching.patch

    def fail(model):
        patch(model)
        raise MemoryError

    monkeypatch.setattr(patching, "patch", fail)


def failing_last_layer(monkeypatch):
    encode = Recipe.encode_weight

    def fail(recipe, weight, *scale):
        if weight.shape == (128, 256) and not weight.is_meta:
            raise MemoryError
        return encode(recipe, weight, *scale)

    monkeypatch.setattr(Recipe, "encode_weight", fail)


@pytest.mark.parametrize("sabotage", [failing_patch, failing_last_layer])
@pytest.mark.parametrize(
    "prepare", [lambda model: None, nk.patch_rmsnorm], ids=["stock", "patched"]
)
def test_a_failure_leaves_the_model_as_it_was(sabotage, prepare, monkeypatch):
    model = zoo.qwen3()
    prepare(model)
    expected, outline, state = zoo.run_text(model), outline_of(model), model.state_dict()
    sabotage(monkeypatch)
    with pytest.raises(MemoryError):
        nk.quantize_model(model, nk.FP8())
    assert outline_of(model) == outline
    assert_same_state(model.state_dict(), state)
    assert not hasattr(model.config, "quantization_config")
    assert torch.equal(zoo.run_text(model), expected)


def test_a_second_call_finishes_an_interrupted_one(monkeypatch):
    model = zoo.qwen3()
    whole, hold = copy.deepcopy(model), nk.QuantizedLinear.hold
    nk.quantize_model(whole, nk.FP8())

    def interrupt(layer, weight):
        if layer is model.model.layers[1].self_attn.q_proj and not weight.codes.is_meta:
            raise KeyboardInterrupt
        hold(layer, weight)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nk.QuantizedLinear, "hold", interrupt)
        nk.quantize_model(model, nk.FP8())
    assert len(layers_of(model)) == 7 and zoo.run_text(model).isfinite().all()
    assert len(nk.quantize_model(model, nk.FP8()).quantized) == 14
    assert torch.equal(zoo.run_text(model), zoo.run_text(whole))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: nk.quantize_model(m, nk.NVFP4()), r"already in FP8\(\). Load its 16-bit"),
        (lambda m: nk.quantize_model(m, nk.MXFP4(), weight_only=False), "cannot be False in MXFP4"),
        (lambda m: nk.quantize_model(m, nk.FP8(), weight_only="yes"), "True, False or None"),
        (lambda m: nk.quantize_model(m, nk.FP8(), head=True), "head must be one of"),
        (lambda m: nk.quantize_model(m.model, nk.FP8(), head=nk.FP8()), "has no output head"),
        (lambda m: nk.quantize_model(m, nk.FP8(scale=torch.ones(1))), "format must be one of"),
        (lambda m: nk.quantize_model(m, "fp8"), "format must be one of"),
        (lambda m: nk.quantize_model(m, nk.FP8(), skip=["up_proj"]), "'up_proj', which matches no"),
        (lambda m: nk.quantize_model([m], nk.FP8()), "a module or a pipeline, not list"),
        (nk.unpatch, "cannot be unpatched.*Load it again"),
    ],
)
def test_mistakes(call, message):
    model = zoo.qwen3()
    nk.quantize_model(model, nk.FP8(), skip=["*.mlp"])
    outline = outline_of(model)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert outline_of(model) == outline


def interrupted_at(step, function):
    """Raises KeyboardInterrupt before that line of those that `quantize_model` itself runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        code = frame.f_code
        if code.co_filename != quantizing.__file__ and code.co_name not in ("take_over", "hold"):
            return None
        if event == "line" and next(lines) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_nothing_is_lost_wherever_it_is_interrupted():
    stock = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    whole, x = copy.deepcopy(stock), torch.randn(3, 32)
    nk.quantize_model(whole, nk.FP8())
    for step in itertools.count():
        model = copy.deepcopy(stock)
        if not interrupted_at(step, functools.partial(nk.quantize_model, model, nk.FP8())):
            break
        for layer, *either in zip(model, stock, whole):
            assert any(torch.equal(layer(x), each(x)) for each in either), step
        nk.quantize_model(model, nk.FP8())
        assert_same_state(model.state_dict(), whole.state_dict())
    assert step > 100


def test_a_second_interrupt_does_not_stop_the_recovery(monkeypatch):
    model, restore, calls = zoo.qwen3(), quantizing._restore, []
    expected = zoo.run_text(model)

    def interrupted_once(originals):
        calls.append(None)
        if len(calls) == 1:
            raise KeyboardInterrupt
        restore(originals)

    failing_patch(monkeypatch)
    monkeypatch.setattr(quantizing, "_restore", interrupted_once)
    with pytest.raises(MemoryError):
        nk.quantize_model(model, nk.FP8())
    assert torch.equal(zoo.run_text(model), expected)


@pytest.mark.parametrize("part", ["", "model", "model.layers.0.mlp"])
def test_a_compiled_module_is_quantised(part):
    model, plain = zoo.qwen3(), zoo.qwen3()
    compiled = torch.compile(model.get_submodule(part), backend="eager")
    if part:
        model.set_submodule(part, compiled)
    report = nk.quantize_model(model if part else compiled, nk.FP8())
    assert report.quantized == nk.quantize_model(plain, nk.FP8()).quantized
    assert len(layers_of(model)) == 14 and model.config.quantization_config


def test_the_report_and_the_config_say_whether_inputs_are_quantised(kind):
    model = zoo.qwen3()
    report = kind.quantize(model)
    assert report.weight_only is model.config.quantization_config["weight_only"] is kind.weight_only
    assert ("weight-only" in str(report)) == kind.weight_only


@pytest.mark.parametrize("weight_only", [False, True])
def test_only_an_explicit_weight_only_changes_an_earlier_choice(format, weight_only):
    model = zoo.qwen3()
    direct = copy.deepcopy(model)
    nk.quantize_model(direct, format, weight_only=weight_only)
    nk.quantize_model(model, format, weight_only=not weight_only, skip="*.mlp")
    assert nk.quantize_model(model, format).weight_only is not weight_only
    assert nk.quantize_model(model, format, weight_only=weight_only).weight_only is weight_only
    assert all(buffer.is_contiguous() for buffer in model.buffers())
    assert torch.equal(zoo.run_text(model), zoo.run_text(direct))


@pytest.mark.parametrize("vocabulary", [256, 257])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_head_has_its_own_format(is_tied, vocabulary, fp8, device):
    model = zoo.qwen3(tie_word_embeddings=is_tied, vocab_size=vocabulary).to(device, torch.bfloat16)
    embedding = model.model.embed_tokens.weight.clone()
    nk.quantize_model(model, nk.NVFP4())
    expected = zoo.run_text(model)
    report = nk.quantize_model(model, nk.NVFP4(), head=fp8)

    weight_only = vocabulary == 257  # PyTorch has no product of that size.
    assert report.quantized == layers_of(model) and "lm_head" not in report.skipped
    assert report.heads == {"lm_head": describe("FP8()", weight_only)}
    mark = model.config.quantization_config
    assert (mark["format"], mark["weight_only"]) == ("NVFP4()", True)
    assert mark["others"] == {"lm_head": {"format": "FP8()", "weight_only": weight_only}}
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    actual = zoo.run_text(model)
    assert 0 < relative_error(actual, expected) < 0.045  # FP8 costs 2.7% for each operand.

    model.tie_weights()
    nk.quantize_model(model, nk.NVFP4())
    assert torch.equal(zoo.run_text(model), actual)


@pytest.mark.parametrize(
    "duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "a copy"]
)
def test_bert_ties_a_quantised_head_whose_bias_is_tied_too(duplicate):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=100, num_hidden_layers=1, **sizes)
    model = transformers.BertForMaskedLM(config).eval()
    nk.quantize_model(model, nk.FP8(), head=nk.FP8())
    model = duplicate(model)
    head, embedding = model.cls.predictions, model.bert.embeddings.word_embeddings
    head.bias = nn.Parameter(torch.randn(100))
    embedding.weight.normal_()
    model.tie_weights()
    assert type(head.decoder) is nk.QuantizedLinear and head.decoder.bias is head.bias
    assert 0 < relative_error(head.decoder.weight, embedding.weight) < 0.03
    assert model(zoo.tokens("cpu") % 100).logits.isfinite().all()


def gpt2():
    config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("format", [nk.FP8(), nk.NVFP4()], ids=["fp8", "nvfp4"])
def test_gpt2s_transposed_layers(format, device):
    model = gpt2().to(device)
    twin = copy.deepcopy(model)
    names = nk.quantize_model(model, format, weight_only=True).quantized
    assert len(names) == 8
    for name in names:
        stock, decoded = twin.get_submodule(name).weight, model.get_submodule(name).weight.t()
        assert relative_error(decoded, stock) < 0.09
        stock.copy_(decoded)
    assert relative_error(zoo.run_text(model), zoo.run_text(twin)) < 1e-4


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_transposed_layer_with_an_adapter_is_left():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(gpt2(), peft.LoraConfig(target_modules=["c_proj"]))
    report = nk.quantize_model(model, nk.FP8())
    assert len(report.quantized) == 4
    assert sum("expects a transposed weight" in each for each in report.skipped.values()) == 4


def training_losses(model, tokens):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(12):
        with torch.enable_grad():
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("format", [nk.NVFP4(), nk.FP8()], ids=["nvfp4", "fp8"])
def test_a_loras_loss_falls(format, checkpointing, device):
    peft = pytest.importorskip("peft")
    model, tokens = zoo.qwen3().to(device, torch.bfloat16), zoo.tokens(device)
    nk.quantize_model(model, format)
    if checkpointing:
        model.gradient_checkpointing_enable()
    # In the first block, so that every gradient has to pass through quantised layers.
    config = peft.LoraConfig(r=16, target_modules=["v_proj", "up_proj"], layers_to_transform=[0])
    model = peft.get_peft_model(model, config).train()
    losses = training_losses(model, tokens)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("adapted", "saved"), [("lm_head", "up_proj"), ("up_proj", "lm_head")])
def test_all_that_an_adapter_trains_is_left(adapted, saved):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=[adapted], modules_to_save=[saved])
    model = peft.get_peft_model(zoo.qwen3(), config)
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    report = nk.quantize_model(model, nk.FP8(), head=nk.FP8())
    assert trained <= dict(model.named_parameters()).keys()
    assert len(report.heads) == 1
