"""`save_pretrained` and then `nk.from_pretrained` give back the same bits."""

import copy
import io
import os

import pytest
import torch
import transformers
from models.pretrained import SMOLLM, folder_of
from models.tiny import language
from quantization.formats import KINDS, assert_same_state

import normkern as nk

from .architectures import ARCHITECTURES, build, run
from .support import (
    assert_same_model,
    config_of,
    kinds,
    load,
    saved,
    set_quantization_config,
    tensors_of,
)

AUTO = transformers.AutoModelForCausalLM


def assert_round_trips(model, folder, run=run, **options):
    model.save_pretrained(folder, **options)
    loaded = load(type(model), folder, device=model.device)
    assert kinds(loaded)
    assert_same_model(loaded, model, run)
    return loaded


def is_compressed_tensors(folder):
    return config_of(folder)["quantization_config"].get("quant_method") == "compressed-tensors"


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture(name, original_format, device, tmp_path):
    model = build(name).to(device)
    nk.quantize_model(model, nk.NVFP4())
    options = {"max_shard_size": "30KB", "save_original_format": original_format}
    assert_round_trips(model, tmp_path, **options)
    assert is_compressed_tensors(tmp_path)
    assert "normkern" not in config_of(tmp_path)["quantization_config"]


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_format_twice(kind, name, tmp_path):
    model = build(name)
    kind.quantize(model)
    assert_round_trips(assert_round_trips(model, tmp_path / "first"), tmp_path / "second")
    assert config_of(tmp_path / "first") == config_of(tmp_path / "second")


@pytest.mark.parametrize("name", ["llama", "tied", "bert"])
def test_a_head_in_another_format(name, tmp_path):
    model = build(name)
    nk.quantize_model(model, nk.NVFP4(), head=nk.FP8())
    assert_round_trips(model, tmp_path)


def test_a_config_whose_parts_take_no_further_keys(tmp_path):
    model = language.build("DbrxForCausalLM").model
    nk.quantize_model(model, nk.FP8())
    assert_round_trips(model, tmp_path)


def test_layers_that_differ_in_weight_only_or_were_skipped(tmp_path):
    model = build("vision")
    nk.quantize_model(model, nk.FP8(), skip="*.k_proj")
    mlp = model.model.language_model.layers[0].mlp
    mlp.up_proj = nk.QuantizedLinear(mlp.up_proj, nk.FP8(), weight_only=True)
    assert_round_trips(model, tmp_path)


def test_a_global_scale_that_its_reciprocal_does_not_give_back(tmp_path):
    """Those of ModelOpt and of 0.1.0 can be any number."""
    model = build("moe")
    nk.quantize_model(model, nk.NVFP4())
    scales = torch.rand(100) / 1e4
    scale = scales[scales.reciprocal().reciprocal() != scales][0]
    for name, tensor in model.named_buffers():
        if name.endswith(("o_proj.scale", "down_scale")):
            tensor.fill_(scale)
    assert_round_trips(model, tmp_path)


def test_saving_changes_nothing_and_copies_no_experts(tmp_path, monkeypatch):
    model = build("moe", tie_word_embeddings=True)
    nk.quantize_model(model, nk.NVFP4(), head=nk.FP8())
    model.save_pretrained(tmp_path)  # transformers fills in `architectures`.
    before, written = copy.deepcopy(model), {}
    monkeypatch.setattr(
        transformers.modeling_utils,
        "safe_save_file",
        lambda tensors, *_, **__: written.update(tensors),
    )
    model.save_pretrained(tmp_path)
    assert_same_model(model, before)
    assert model.config.to_dict() == before.config.to_dict()
    codes = written["model.layers.0.mlp.experts.10.down_proj.weight_packed"]
    assert codes.data_ptr() == model.model.layers[0].mlp.experts.down_codes[10].data_ptr()


def test_the_names_are_those_of_the_original_checkpoint(tmp_path):
    for name in ("vision", "mixtral"):
        model = load(saved(name, tmp_path / name), tmp_path / name, nk.FP8())
        model.save_pretrained(tmp_path / "fp8")
        ours = {key for key in tensors_of(tmp_path / "fp8") if not key.endswith("_scale")}
        assert ours == tensors_of(tmp_path / name).keys()


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    """`Trainer` gives one."""
    model, other = build("moe"), build("moe")
    for each in (model, other):
        nk.quantize_model(each, nk.MXFP4())
    state = other.state_dict()
    model.save_pretrained(tmp_path, state_dict=state)
    assert list(state) == list(other.state_dict())
    assert_same_model(load(AUTO, tmp_path), other)
    with pytest.raises(ValueError, match="state_dict must be the quantised model's"):
        model.save_pretrained(tmp_path, state_dict=build("moe").state_dict())


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_a_given_state_dict_that_was_cast_or_has_another_format_is_refused(name, tmp_path):
    model, other = build(name), build(name)
    nk.quantize_model(model, nk.FP8())
    nk.quantize_model(other, nk.NVFP4())
    cast = {key: tensor.bfloat16() for key, tensor in model.state_dict().items()}
    for state in (cast, other.state_dict()):
        with pytest.raises(ValueError, match="state_dict must be the quantised model's"):
            model.save_pretrained(tmp_path, state_dict=state)
    assert not list(tmp_path.iterdir())


def through_a_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_pickle])
def test_a_copy_saves_its_own_weights(duplicate, tmp_path):
    model = build("bert")
    nk.quantize_model(model, nk.FP8())
    other = duplicate(model)
    nk.patch(other)  # A pickle does not keep the patch.
    other.bert.encoder.layer[0].output.dense.weight.mul_(2)
    assert_round_trips(other, tmp_path)
    assert is_compressed_tensors(tmp_path)


def test_one_line_converts_a_checkpoint(tmp_path):
    cls = saved("vision", tmp_path / "original")
    load(cls, tmp_path / "original", nk.NVFP4()).save_pretrained(tmp_path / "ours")
    assert_same_model(load(cls, tmp_path / "ours"), load(cls, tmp_path / "original", nk.NVFP4()))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_file_loads_as_a_state_dict(kind, tmp_path):
    """That is how `Trainer` resumes, and loads its best model at the end."""
    model, other = build("llama"), build("llama")
    for each in (model, other):
        kind.quantize(each)
    model.save_pretrained(tmp_path)
    other.load_state_dict(tensors_of(tmp_path))
    assert_same_model(other, model)


def test_a_pipeline_saves_it(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(SMOLLM))
    pipeline = transformers.pipeline(
        "text-generation", build("llama"), tokenizer=tokenizer, device="cpu"
    )
    nk.quantize_model(pipeline, nk.NVFP4())
    pipeline.save_pretrained(tmp_path)
    assert is_compressed_tensors(tmp_path)
    assert_same_model(load(AUTO, tmp_path), pipeline.model)


def test_push_to_hub_uploads_it(tmp_path, monkeypatch):
    def upload(model, folder, *_, **__):
        os.rename(folder, tmp_path / "uploaded")
        os.mkdir(folder)

    repo = type("Repo", (), {"repo_id": "someone/model"})
    card = type("Card", (), {"save": lambda *_: None})
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda *_, **__: repo)
    monkeypatch.setattr(transformers.utils.hub, "create_and_tag_model_card", lambda *_, **__: card)
    monkeypatch.setattr(transformers.PreTrainedModel, "_upload_modified_files", upload)
    model = build("llama")
    nk.quantize_model(model, nk.NVFP4())
    model.push_to_hub(repo.repo_id)
    assert is_compressed_tensors(tmp_path / "uploaded")
    assert_same_model(load(AUTO, tmp_path / "uploaded"), model)


def test_sentence_transformers_saves_it(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    build("bert").bert.save_pretrained(tmp_path / "bert")
    (tmp_path / "bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    encoder = library.SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    nk.quantize_model(encoder, nk.NVFP4())
    encoder.save(str(tmp_path / "saved"), create_model_card=False)
    assert is_compressed_tensors(tmp_path / "saved")
    assert_same_model(load(transformers.AutoModel, tmp_path / "saved"), encoder[0].auto_model)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_model_of_which_only_a_part_was_given_to_quantize_model(kind, tmp_path):
    model = build("mixtral")
    kind.quantize(model.model.layers)
    assert_round_trips(model, tmp_path)
    assert is_compressed_tensors(tmp_path)


@pytest.mark.parametrize(
    ("name", "part"),
    [("mixtral", "model.layers"), ("vision", "model.language_model"), ("tied", "model")],
)
def test_such_a_model_saves_what_the_whole_one_would(name, part, tmp_path):
    model = build(name)
    whole = copy.deepcopy(model)
    nk.quantize_model(model.get_submodule(part), nk.NVFP4())
    nk.quantize_model(whole, nk.NVFP4(), skip=["*.vision_tower"] if name == "vision" else [])
    whole.save_pretrained(tmp_path / "whole")
    keys = list(model.state_dict())
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder)
        assert_same_state(tensors_of(folder), tensors_of(tmp_path / "whole"))
        assert config_of(folder) == config_of(tmp_path / "whole")
        assert list(model.state_dict()) == keys


def test_layers_that_were_made_by_hand_in_several_formats(tmp_path):
    model = build("llama")
    mlp = model.model.layers[1].mlp
    mlp.up_proj = nk.QuantizedLinear(mlp.up_proj, nk.FP8(), weight_only=True)
    mlp.down_proj = nk.QuantizedLinear(mlp.down_proj, nk.NVFP4(), weight_only=False)
    nk.patch(model)
    assert_round_trips(model, tmp_path)
    assert is_compressed_tensors(tmp_path)


def test_such_a_model_whose_layers_transformers_would_join(tmp_path):
    model = build("joined")
    nk.quantize_model(model.layers, nk.NVFP4())
    nk.patch(model)
    assert_round_trips(model, tmp_path)


def test_layers_that_the_config_knows_by_other_names_keep_their_inputs(tmp_path):
    model = build("llama")
    nk.quantize_model(model, nk.FP8(), weight_only=True)
    model.save_pretrained(tmp_path)
    config = config_of(tmp_path)["quantization_config"]
    config["config_groups"]["group_0"]["targets"] = ["re:transformer.h.*"]
    set_quantization_config(tmp_path, config)
    assert_same_model(load(AUTO, tmp_path), model)


def test_a_config_that_is_saved_over_the_folders_own(tmp_path):
    model = build("llama")
    nk.quantize_model(model, nk.NVFP4(), weight_only=False, head=nk.FP8())
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert_same_model(load(AUTO, tmp_path), model)


def test_the_caller_overrules_the_saved_weight_only(tmp_path):
    model = build("llama")
    nk.quantize_model(model, nk.FP8())
    model.save_pretrained(tmp_path)
    nk.quantize_model(model, nk.FP8(), weight_only=True)
    assert_same_model(load(AUTO, tmp_path, weight_only=True), model)


def test_a_format_quantises_only_what_is_in_16_bits(tmp_path):
    model = build("llama")
    nk.quantize_model(model, nk.FP8(), skip="*.mlp")
    model.save_pretrained(tmp_path)
    nk.quantize_model(model.model.layers[0].mlp, nk.NVFP4())
    nk.quantize_model(model.model.layers[1].mlp, nk.NVFP4())
    assert_same_model(load(AUTO, tmp_path, nk.NVFP4()), model)


@pytest.mark.gpu
def test_inputs_stay_in_16_bits_on_a_gpu_that_cannot_quantise_them(tmp_path):
    model = build("llama")
    nk.quantize_model(model, nk.NVFP4(), weight_only=False)
    model.save_pretrained(tmp_path)
    has_product = torch.cuda.get_device_capability() >= (10, 0)
    assert set(kinds(load(AUTO, tmp_path, device="cuda")).values()) == {
        ("NVFP4()", not has_product)
    }


def test_smollm2_by_its_hub_id_answers_the_same_after_saving(device, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(SMOLLM))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )

    def answer(model):
        tokens = model.generate(**inputs.to(device), max_new_tokens=8, do_sample=False)
        return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :])

    model = nk.from_pretrained(AUTO, SMOLLM, nk.FP8(), device=device)
    assert len(kinds(model)) == 210
    first = answer(model)
    assert "Paris" in first
    assert answer(assert_round_trips(model, tmp_path)) == first
