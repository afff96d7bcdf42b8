"""The two steps of scripts/sanitize.sh, which meet in a file of chosen calls."""

import argparse
import json
import sys
from pathlib import Path

import local_variant
import torch

DEVICE = torch.device("cuda")


def survey(chosen_file, family):
    from . import survey
    from .sweep import sweep

    calls, library = sweep(family), survey.library_path(family)
    kernels = survey.trace_kernels(calls, DEVICE, chosen_file.with_name("trace.json"))
    launches = survey.by_call(kernels, calls)
    chosen = survey.choose(calls, launches)
    own = [index for index in chosen if not survey.calls_a_matmul(launches[index])]
    chosen_file.write_text(json.dumps({"memcheck": chosen, "racecheck": own, "initcheck": own}))

    compiled = survey.compiled_kernels(library)
    missed = survey.missed_kernels(compiled, [launches[index] for index in chosen])
    print(
        f"{len(chosen)} calls, chosen from {len(calls)}, launch {len(compiled) - len(missed)} of "
        f"the {len(compiled)} kernels in {library}"
    )
    for name in missed:
        print("missed:", name.replace("normkern::", ""))
    return 1 if missed or not compiled else 0


def run(chosen_file, tool, family, shard, shards):
    from .launch import launch
    from .sweep import sweep

    calls = sweep(family)
    # Where the profiler does not work the script fails, but a sample is still worth checking.
    sample = range(0, len(calls), 11)
    chosen = json.loads(chosen_file.read_text())[tool] if chosen_file.exists() else sample
    chosen = chosen[shard::shards]
    for index in chosen:
        print(calls[index], flush=True)  # A finding then follows the call that caused it.
        for output in launch(calls[index], DEVICE):
            output.cpu()  # So that initcheck reports any byte that was left unwritten.
    if torch.cuda.memory_reserved():
        sys.exit("PyTorch's caching allocator is on, and hides the bounds of tensors")
    print(f"finished {len(chosen)} calls")
    return 0


def main():
    parser = argparse.ArgumentParser(prog="python -m sanitizer", description=__doc__)
    parser.add_argument("step", choices=["survey", "run"])
    parser.add_argument("chosen", type=Path, help="the file that survey writes and run reads")
    parser.add_argument("--family", help="a [kernel.*] table of build.toml; by default all")
    parser.add_argument(
        "--tool", choices=["memcheck", "racecheck", "initcheck"], default="memcheck"
    )
    parser.add_argument("--shard", type=int, default=0)
    parser.add_argument("--shards", type=int, default=1)
    options = parser.parse_args()
    local_variant.import_as_normkern()  # Before anything imports normkern.
    if options.step == "survey":
        return survey(options.chosen, options.family)
    return run(options.chosen, options.tool, options.family, options.shard, options.shards)


if __name__ == "__main__":
    sys.exit(main())
