#!/usr/bin/env bash
# Installs this checkout into .venv, with the extras given: scripts/setup.sh test lint
set -euo pipefail
cd "$(dirname "$0")/.."

extras=("$@")
if [[ -z ${CUDA_HOME:-} && ! -x /usr/local/cuda/bin/nvcc ]] && ! command -v nvcc >/dev/null; then
  extras+=(jit)
fi
requirement=.$(IFS=,; echo "${extras[*]:+[${extras[*]}]}")

echo "Installing $requirement into .venv; the first time, torch is a download of several GB." >&2
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --editable "$requirement"
