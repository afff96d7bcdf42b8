#!/usr/bin/env bash
# Sets up .venv, runs RMSNorm, and prints its error and speed.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
# torch warns when NumPy is missing, and nothing here needs it.
exec .venv/bin/python -W "ignore:Failed to initialize NumPy" scripts/demo.py
