#!/usr/bin/env bash
# Sets up .venv, runs RMSNorm, and prints its error and speed.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
exec .venv/bin/python scripts/demo.py
