"""`quantize_model`: what it chooses, what it reports, and how it fails."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from models import zoo
from torch import nn

import normkern as nk
from normkern import patching
from normkern.models import quantize as quantizing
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
    assert str(report).splitlines()[:2] == [
        "normkern quantised 14 layers and skipped 2: 0.7 MiB of weights became 0.4 MiB",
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
    assert capsys.readouterr().err.endswith("\rnormkern: quantised 4 of 4 layers\n")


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
