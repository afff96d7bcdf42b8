#!/usr/bin/env bash
# Runs the tests in parallel with $PYTHON, installing nothing. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

# The workers already fill the cores. Each holds a CUDA context, hence their cap; loadgroup keeps
# the `huge` tests on one of them.
export OMP_NUM_THREADS=1
exec "${PYTHON:-python3}" -m pytest -q -n auto --maxprocesses 12 --dist loadgroup "$@"
