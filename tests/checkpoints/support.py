"""Loads, edits and compares checkpoints."""

import json

import torch
from quantization.formats import assert_same_state
from safetensors.torch import load_file, save_file

import normkern as nk
from normkern.models.checkpoints.marks import quantized_modules
from normkern.quantization.experts import QuantizedExperts

from .architectures import build, class_of, run


def saved(name, folder, **options):
    build(name).save_pretrained(folder, **options)
    return class_of(name)


def load(cls, folder, *arguments, **options):
    return nk.from_pretrained(cls, folder, *arguments, **{"device": "cpu", **options})


def kinds(model):
    """The format and `weight_only` of each quantised module."""
    return {name: (x.recipe.name, x.weight_only) for name, x in quantized_modules(model).items()}


def assert_same_model(actual, expected, run=run):
    assert type(actual) is type(expected)
    assert kinds(actual) == kinds(expected)
    assert_same_state(actual.state_dict(), expected.state_dict())
    assert not any(tensor.is_meta for tensor in (*actual.parameters(), *actual.buffers()))
    assert torch.equal(run(actual), run(expected))


def weights(model):
    """Its tensors in fp32, under the names and in the layouts of the 16-bit model."""
    found = dict(model.named_parameters(remove_duplicate=False))
    for name, module in quantized_modules(model).items():
        if isinstance(module, QuantizedExperts):
            for projection, own in module.weight_names.items():
                stack = module.quantized(projection).dequantize()
                found[f"{name}.{own}"] = stack.mT if module.is_transposed else stack
        else:
            found[f"{name}.weight"] = module.quantized_weight.dequantize()
    return {name: tensor.float().cpu() for name, tensor in found.items()}


def assert_same_weights(actual, expected, roundings=1):
    """`expected` has been rounded to bf16 that many times, where ours are exact."""
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        torch.testing.assert_close(
            tensor, expected[name].float(), rtol=roundings * 2**-8, atol=0, msg=name
        )


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def set_quantization_config(folder, value):
    config = {**config_of(folder), "quantization_config": value}
    (folder / "config.json").write_text(json.dumps(config))


def tensors_of(folder):
    return {
        k: v.clone() for file in folder.glob("*.safetensors") for k, v in load_file(file).items()
    }


def replace_tensors(folder, tensors):
    """A tensor that is None is left out."""
    kept = {key: tensor.contiguous() for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def stacked(tensors, model):
    """Adds the stacks that `model` has, from the three Linear layers of each expert."""
    tensors = dict(tensors)
    for name, module in quantized_modules(model).items():
        if not isinstance(module, QuantizedExperts):
            continue
        for last, ending in (("weight", ""), ("bias", "_bias")):
            if f"{name}.0.up_proj.{last}" not in tensors:
                continue
            gate, up, down = (
                torch.stack(
                    [
                        tensors[f"{name}.{e}.{x}_proj.{last}"]
                        for e in range(module.shapes["down"][0])
                    ]
                )
                for x in ("gate", "up", "down")
            )
            if model.config.model_type != "gpt_oss":
                gate_up = torch.cat([gate, up], 1)
            else:
                gate_up = torch.stack([gate, up], 2).flatten(1, 2)
                gate_up, down = (gate_up, down) if ending else (gate_up.mT, down.mT)
            tensors[f"{name}.gate_up_proj{ending}"] = gate_up
            tensors[f"{name}.down_proj{ending}"] = down
    return tensors
