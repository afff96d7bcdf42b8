"""Writes each of CHECKPOINTS into the folder that it is given, and its decoded weights beside it.

llmcompressor needs older libraries than the tests do, so this is a program of its own.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from .architectures import build, class_of, tokens

KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8"]
ROUTERS = ["re:.*gate$", "re:.*router$"]

# The architecture of each, and the arguments of its QuantizationModifier.
CHECKPOINTS = {
    **{preset: ("llama", {"scheme": preset}) for preset in PRESETS},
    **{f"moe {preset}": ("moe", {"scheme": preset}) for preset in PRESETS},
    "mixtral": ("mixtral", {"scheme": "NVFP4"}),
    "gpt_oss": ("gpt_oss", {"scheme": "NVFP4A16"}),
    "llama4": ("llama4", {"scheme": "FP8_DYNAMIC"}),
    "tied": ("tied", {"scheme": "FP8", "kv_cache_scheme": KV_CACHE}),
    "vision": ("vision", {"scheme": "FP8_DYNAMIC", "ignore": ["lm_head", "re:.*vision_tower.*"]}),
    "quantised tower": ("vision", {"scheme": "NVFP4A16"}),
    "quantised head": ("llama", {"scheme": "MXFP8", "ignore": []}),
    "mixed": (
        "llama",
        {"scheme": {"FP8_DYNAMIC": ["re:.*self_attn.*_proj$"], "NVFP4A16": ["re:.*mlp.*_proj$"]}},
    ),
    "W4A16": ("llama", {"scheme": "W4A16"}),
    "W8A8": ("llama", {"scheme": "W8A8"}),
}


def write(folder, architecture, arguments):
    from compressed_tensors import ModelCompressor
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    build(architecture).save_pretrained(folder / "original")
    model = class_of(architecture).from_pretrained(folder / "original")
    modifier = QuantizationModifier(**{"ignore": ["lm_head", *ROUTERS], **arguments})
    samples = torch.utils.data.DataLoader([{"input_ids": row} for row in tokens()])
    pipeline = "datafree" if architecture in ("vision", "gpt_oss", "llama4") else "basic"
    oneshot(model=model, recipe=modifier, dataset=samples, processor=object(), pipeline=pipeline)
    model.save_pretrained(folder, max_shard_size="200KB")

    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    weights = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    save_file(weights, folder / "original/decoded.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, checkpoint in CHECKPOINTS.items():
        write(Path(sys.argv[1], name), *checkpoint)
