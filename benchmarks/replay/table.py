"""Turns the results into the tables of docs/cudagraph.md."""

from collections.abc import Iterator, Sequence
from typing import Any

from .subjects import MODELS

Row = dict[str, Any]

GB10_BYTES_PER_SECOND = 230e9  # What a kernel that only reads is reported to reach.
# Tokens a second on a DGX Spark, by model, format and streams, as others have published them.
PUBLISHED = {
    ("Llama-8B", "patch", 1): "13.1 (vLLM)",
    ("Llama-8B", "FP8", 1): "22 (vLLM)",
    ("Llama-8B", "NVFP4", 1): "38.8 (TensorRT-LLM)",
    ("Qwen3-30B-A3B", "NVFP4", 1): "65 (vLLM)",
    ("gpt-oss-20b", "MXFP4", 1): "83 (llama.cpp)",
    ("gpt-oss-20b", "MXFP4", 16): "436 (llama.cpp)",
}
REPLAYED = " + cudagraph"
# The first variant is to be at least this many times as fast as the second.
SPEEDUPS = [
    ("Qwen3-1.7B", "patch + cudagraph", "compiled", 1.1),
    ("Llama-8B", "patch + cudagraph", "compiled", 1.0),
    ("Llama-8B", "FP8 + cudagraph", "patch + cudagraph", 1.45),
    ("Llama-8B", "NVFP4 + cudagraph", "patch + cudagraph", 1.8),
    ("Qwen3-30B-A3B", "NVFP4 + cudagraph", "stock", 10.0),
]
UNLIMITED_SLACK = 1.1


def tables(lines: Sequence[Row]) -> str:
    """The first line describes the machine. The lines of further runs on it may follow."""
    machine, rows = lines[0], [line for line in lines if "model" in line]
    rows.sort(key=lambda row: list(MODELS).index(row["model"]))
    by_variant: dict[tuple[str, str], dict[tuple[int, int], Row]] = {}
    for row in rows:
        sizes = by_variant.setdefault((row["model"], row["variant"]), {})
        sizes[row["streams"], row["context"]] = row
    sizes_run = sorted({(row["streams"], row["context"]) for row in rows})
    smallest = {
        key: sizes[sizes_run[0]] for key, sizes in by_variant.items() if sizes_run[0] in sizes
    }
    speeds = [
        [*key, *(_speed(sizes.get(size)) for size in sizes_run), *_waits(sizes, sizes_run)]
        for key, sizes in by_variant.items()
    ]
    versions = machine["versions"]
    waits = [f"First token after {context}, ms" for streams, context in sizes_run if streams == 1]
    return "\n\n".join(
        [
            f"{machine['gpu']}; {machine['cpu']}; torch {versions['torch']}; "
            f"transformers {versions['transformers']}. Tokens a second, by streams × context:",
            _table(["Model", "Variant", *(f"{n} × {c}" for n, c in sizes_run), *waits], speeds),
            "The targets, for {} stream and {} tokens of context:".format(*sizes_run[0]),
            _table(["Model", "Compared", "Target", "Measured", "Met"], list(_targets(smallest))),
            "The projection for a GB10, in tokens a second:",
            _table(
                ["Model", "Weights", "Streams", "GB a step", "GB10, projected", "GB10, published"],
                list(_projections(rows, sizes_run[0][1])),
            ),
        ]
    )


def _speed(row: Row | None) -> str:
    if row is None or "token_ms" not in row:
        return "" if row is None else "no memory"
    return f"{1e3 * row['streams'] / row['token_ms']:.0f}" + " (eager)" * bool(row["reason"])


def _waits(sizes: dict[tuple[int, int], Row], sizes_run: list[tuple[int, int]]) -> list[str]:
    waits = (sizes.get(size, {}).get("first_token_ms") for size in sizes_run if size[0] == 1)
    return [f"{wait:.0f}" if wait else "" for wait in waits]


def _targets(rows: dict[tuple[str, str], Row]) -> Iterator[list[str]]:
    def line(model: str, compared: str, least: float, ratio: float) -> list[str]:
        return [
            model,
            compared,
            f"{least:.2f}×",
            f"{ratio:.2f}×",
            "yes" if ratio >= least else "no",
        ]

    for model, ours, theirs, least in SPEEDUPS:
        if (model, ours) in rows and (model, theirs) in rows:
            ratio = rows[model, theirs]["token_ms"] / rows[model, ours]["token_ms"]
            yield line(model, f"{ours}, against {theirs}", least, ratio)
    replayed = {key: row for key, row in rows.items() if "unlimited_call_ms" in row}
    ratios = {
        ("A call of 8 tokens, against the same variant's eager call", 1.0): {
            key: row["eager_call_ms"] / row["short_call_ms"] for key, row in replayed.items()
        },
        **{
            (f"{what} with `max_new_tokens=8`, over that with 32768", 1 / UNLIMITED_SLACK): {
                key: row[f"short_call_{unit}"] / row[f"unlimited_call_{unit}"]
                for key, row in replayed.items()
                if row[f"unlimited_call_{unit}"]
            }
            for what, unit in (("Time", "ms"), ("Peak memory", "bytes"))
        },
    }
    for (compared, least), found in ratios.items():
        if found:
            model, name = worst = min(found, key=found.__getitem__)
            yield line(f"The worst: {model}, {name}", compared, least, found[worst])


def _projections(rows: Sequence[Row], context: int) -> Iterator[list[str]]:
    for row in rows:
        name, streams = row["variant"].removesuffix(REPLAYED), row["streams"]
        if name not in (row["variant"], "stock") and row["context"] == context:
            yield [
                row["model"],
                "bf16" if name == "patch" else name,
                str(streams),
                f"{row['bytes'] / 1e9:.2f}",
                f"{streams * GB10_BYTES_PER_SECOND / row['bytes']:.0f}",
                PUBLISHED.get((row["model"], name, streams), ""),
            ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
