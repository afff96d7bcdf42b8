"""Calls `generate`, and compares what two calls return."""

import torch
import transformers

from ..tiny import language
from .recording import tensors

CACHE = "past_key_values" if transformers.__version__.startswith("5.17.") else "cache"
NEW_TOKENS = 12
DEFAULTS = {
    "max_new_tokens": NEW_TOKENS,
    "do_sample": False,
    "eos_token_id": None,
    "pad_token_id": 0,
    "output_logits": True,
    "return_dict_in_generate": True,
}
# A usual prompt is shorter than these windows, and its call passes them.
WINDOWS = ["sliding_window", "attention_chunk_size", "attention_window_size", "window_size"]
WINDOWS += ["keep_window_size"]


def tiny(name, device="cpu", **changes):
    default = vars(getattr(transformers, name).config_class())
    usual = {key: 10 for key in WINDOWS if default.get(key)}
    if default.get("is_decoder") is False:
        usual["is_decoder"] = True
    return language.build(name, **usual | changes).model.eval().to(device)


def prompt(model, lengths=(7, 4)):
    """A batch that is padded on the left."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(16, 128, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def generate(model, inputs=None, **settings):
    torch.manual_seed(0)
    return model.generate(**(inputs or prompt(model)), **DEFAULTS | settings)


def cache_contents(cache):
    """The tensors and lengths of a cache of transformers' own layers."""
    names = ("keys", "values", "conv_states", "recurrent_states")
    layers = getattr(cache, "layers", ())
    states = [getattr(layer, name, None) for layer in layers for name in names]
    lengths = [int(layer.get_seq_length()) for layer in layers if hasattr(layer, "get_seq_length")]
    return tensors(states), lengths


def assert_close(actual, expected, tolerance):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (each.double().nan_to_num(neginf=0.0) for each in (ours, theirs))
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def assert_same(actual, expected, tolerance=1e-4):
    """The default is for fp32, where only the order of sums may differ."""
    assert torch.equal(actual.sequences, expected.sequences)
    assert actual.keys() == expected.keys()
    for name in ("logits", "scores", "hidden_states", "attentions"):
        assert_close(tensors(actual.get(name)), tensors(expected.get(name)), tolerance)
    assert type(actual.get(CACHE)) is type(expected.get(CACHE))
    (ours, our_lengths), (theirs, lengths) = (
        cache_contents(x.get(CACHE)) for x in (actual, expected)
    )
    assert our_lengths == lengths
    assert_close(ours, theirs, tolerance)
