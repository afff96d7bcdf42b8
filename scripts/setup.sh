#!/usr/bin/env bash
# Installs this checkout into .venv, with the extras given: scripts/setup.sh test,lint
set -euo pipefail
cd "$(dirname "$0")/.."

install() { .venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}"; }

if [[ ! -x .venv/bin/pip ]]; then
  echo "Setting up .venv. torch is a download of several GB." >&2
  "${PYTHON:-python3}" -m venv .venv
fi
install "${1:-}"

# A second step, or pip may pick the newest nvcc and then search for a torch that allows it.
if [[ -z ${CUDA_HOME:-} && ! -x /usr/local/cuda/bin/nvcc ]] && ! command -v nvcc >/dev/null; then
  install jit
fi
