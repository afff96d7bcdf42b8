"""Measures the peak of GPU plus host memory while a model is quantised, saved and loaded again.

    python -m benchmarks.checkpoints --out benchmarks/results/checkpoints.jsonl

Each model is written with random weights into a temporary folder, and each load has a new process.
"""

from __future__ import annotations

import argparse
import gc
import hashlib
import json
import multiprocessing
import resource
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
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


def warm_up(name: str, format: str, device: str) -> int:
    """Runs a small model, so that the libraries and the GPU's context count as the baseline."""
    with tempfile.TemporaryDirectory() as folder:
        write(name, 1, Path(folder), "cpu", hidden_size=128, intermediate_size=128, vocab_size=128)
        digest(nk.from_pretrained(AUTO, folder, FORMATS[format], device=device))
    gc.collect()
    torch.cuda.empty_cache()
    return memory_in_use()


@contextmanager
def watched(record: Record, step: str, baseline: int) -> Iterator[None]:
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
    record[f"{step}_peak_mib"] = mib(max(*samples, memory_in_use()) - baseline)
    record[f"{step}_seconds"] = round(time.perf_counter() - start, 1)


def mib(count: int) -> int:
    return round(count / 2**20)


def convert(name: str, format: str, source: Path, target: Path, device: str) -> tuple[Record, str]:
    record: Record = {}
    baseline = warm_up(name, format, device)
    with watched(record, "quantize", baseline):
        model = nk.from_pretrained(AUTO, source, FORMATS[format], device=device)
    with watched(record, "save", baseline):
        model.save_pretrained(target, max_shard_size="500MB")
    return {"quantized_mib": mib(size_of(model)), **record}, digest(model)


def reload(name: str, format: str, folder: Path, device: str) -> tuple[Record, str]:
    record: Record = {}
    with watched(record, "reload", warm_up(name, format, device)):
        model = nk.from_pretrained(AUTO, folder, device=device)
    return record, digest(model)


def measure(name: str, format: str, source: Path, device: str) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        first, before = in_a_process(convert, name, format, source, Path(folder), device)
        second, after = in_a_process(reload, name, format, Path(folder), device)
    return {"format": format, **first, **second, "same_bits": before == after}


def in_a_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, help="a file to which the results are appended")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["benchmarks.checkpoints"])
    device = arguments.device
    host = machine.describe(device) if device != "cpu" else {"cpu": machine.describe_cpu()}
    for name in arguments.models:
        for depth in MODELS[name][2]:
            with tempfile.TemporaryDirectory() as folder:
                layer = in_a_process(write, name, depth, Path(folder), device)
                whole = sum(file.stat().st_size for file in Path(folder).iterdir())
                sizes = {"checkpoint_mib": mib(whole), "layer_mib": mib(layer)}
                for format in arguments.formats:
                    record = measure(name, format, Path(folder), device)
                    line = json.dumps({"model": name, "layers": depth, **sizes, **record, **host})
                    print(line, flush=True)
                    if arguments.out:
                        with arguments.out.open("a") as file:
                            print(line, file=file)


if __name__ == "__main__":
    main()
