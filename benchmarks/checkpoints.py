"""Measures the peak of GPU plus host memory while a model is quantised, saved and loaded again.

    python -m benchmarks.checkpoints --out benchmarks/results/checkpoints.jsonl

Each model is written with random weights into a temporary folder.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import hashlib
import json
import resource
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

import normkern as nk
from benchmarks import machine

Record = dict[str, Any]

AUTO: Any = transformers.AutoModelForCausalLM
FORMATS = {"fp8": nk.FP8(), "nvfp4": nk.NVFP4()}
_COMMON = {"vocab_size": 32000, "num_attention_heads": 16, "num_key_value_heads": 4}
# The config of each, and two depths a factor of ten apart.
MODELS: dict[str, tuple[Any, dict[str, int], tuple[int, int]]] = {
    "dense": (transformers.LlamaConfig, {"hidden_size": 3072, "intermediate_size": 8192}, (3, 30)),
    "experts": (
        transformers.Qwen3MoeConfig,
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 64},
        (1, 10),
    ),
}


def write(name: str, depth: int, folder: Path, device: str, **changes: int) -> int:
    """Returns the bytes of one layer."""
    config_class, sizes, _ = MODELS[name]
    config = config_class(**{**_COMMON, **sizes, **changes}, num_hidden_layers=depth)
    with torch.device(device):
        model = AUTO.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    return size_of(model.model.layers[0])


def size_of(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def digest(model: Any) -> str:
    """Of its state dict and its logits."""
    with torch.no_grad():
        logits = model(torch.arange(8, device=model.device)[None]).logits
    assert logits.isfinite().all()
    whole = hashlib.sha1()
    for tensor in (*model.state_dict().values(), logits):
        whole.update(tensor.flatten().view(torch.uint8).cpu().numpy())
    return whole.hexdigest()


def memory_in_use() -> int:
    """Resident pages, those of mapped files too, and all that torch has reserved on the GPU."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resident + (torch.cuda.memory_reserved() if torch.cuda.is_available() else 0)


def baseline() -> int:
    """Memory that was freed but kept for reuse would hide a part of the next peak."""
    gc.collect()
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    return memory_in_use()


@contextmanager
def watched(record: Record, step: str, before: int) -> Iterator[None]:
    """Samples the memory every millisecond."""
    samples, done, start = [memory_in_use()], threading.Event(), time.perf_counter()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(memory_in_use())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    record[f"{step}_peak_mib"] = mib(max(*samples, memory_in_use()) - before)
    record[f"{step}_seconds"] = round(time.perf_counter() - start, 1)


def mib(count: int) -> int:
    return round(count / 2**20)


def round_trip(source: Path, format: str, device: str) -> Record:
    record: Record = {"format": format}
    with tempfile.TemporaryDirectory() as folder:
        with watched(record, "quantize", start := baseline()):
            model = nk.from_pretrained(AUTO, source, FORMATS[format], device=device)
        with watched(record, "save", start):
            model.save_pretrained(folder, max_shard_size="500MB")
        record["quantized_mib"], before = mib(size_of(model)), digest(model)
        del model
        with watched(record, "reload", baseline()):
            model = nk.from_pretrained(AUTO, folder, device=device)
        return {**record, "same_bits": digest(model) == before}


def measure(name: str, depth: int, formats: list[str], device: str, **changes: int) -> list[Record]:
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        layer = write(name, depth, folder, device, **changes)
        whole = sum(file.stat().st_size for file in folder.iterdir())
        sizes = {"layers": depth, "checkpoint_mib": mib(whole), "layer_mib": mib(layer)}
        return [{"model": name, **sizes, **round_trip(folder, each, device)} for each in formats]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, help="a file to which the results are appended")
    arguments = parser.parse_args()
    formats, device = arguments.formats, arguments.device
    host = machine.describe(device) if device != "cpu" else {"cpu": machine.describe_cpu()}
    for name in arguments.models:
        # A small model first, so that the libraries and the GPU's context count as the baseline.
        measure(name, 1, formats, device, hidden_size=128, intermediate_size=128, vocab_size=128)
        for depth in MODELS[name][2]:
            for record in measure(name, depth, formats, device):
                print(line := json.dumps({**record, **host}), flush=True)
                if arguments.out:
                    with arguments.out.open("a") as file:
                        print(line, file=file)


if __name__ == "__main__":
    main()
