#!/usr/bin/env bash
# Builds, runs the GPU tests and benchmarks, with the $PYTHON that is there and no network.
# Arguments go to the benchmark; PYTEST_ADDOPTS narrows the tests.
set -euo pipefail
cd "$(dirname "$0")/.."

export PYTHON=${PYTHON:-python3}
export PYTHONPATH=$PWD/torch-ext${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

stage() { echo "== ${SECONDS} s: $*"; }

stage build
"$PYTHON" -c '
import torch
from normkern._jit import load_kernels

# This raises without a GPU, where the tests would pass by skipping.
print(torch.cuda.get_device_name(), "with torch", torch.__version__)
load_kernels()
'

# The benchmark checks its own results, so it is worth having even after a failed test.
failed=
stage tests
# The last -m wins, so ours goes before the caller's.
PYTEST_ADDOPTS="-m gpu ${PYTEST_ADDOPTS:-}" scripts/pytest.sh || failed+=" tests"
stage benchmark
"$PYTHON" -m benchmarks "$@" || failed+=" benchmark"

stage "done${failed:+, but these failed:$failed}"
[[ -z $failed ]]
