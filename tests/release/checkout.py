"""A checkout with normkern's Python and scripts, but native sources that compile in seconds."""

import os
import shutil
import subprocess
import sys

from ci_tools import ROOT, installed


class Checkout:
    def __init__(self, root):
        self.root = root
        shutil.copytree(ROOT / "tests/loading/tiny", root)
        for folder in ("torch-ext/normkern", "scripts", "benchmarks"):
            shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copy(ROOT / "CARD.md", root)

    def script(self, name, *arguments, **options):
        return python(self.root / "scripts" / name, *arguments, cwd=self.root, **options)


def python(*arguments, cwd, hub=None, oldest_clients=False, fails=False, **variables):
    """Runs a clean process, which is offline unless it is given a `hub`, and returns its output.

    `oldest_clients` gives it the releases of kernels and huggingface_hub that transformers 5.17
    holds its users to.
    """
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "KERNELS_"))}
    inherited.pop("LOCAL_KERNELS", None)
    path = [str(installed("oldest")) if oldest_clients else None, os.environ.get("PYTHONPATH")]
    env = {
        **inherited,
        **({"HF_ENDPOINT": hub.url, "HF_TOKEN": "imitation"} if hub else {"HF_HUB_OFFLINE": "1"}),
        "HF_HOME": str(cwd / "hf"),
        "HF_HUB_DISABLE_XET": "1",
        "NO_PROXY": "127.0.0.1",
        "NORMKERN_CACHE": str(cwd / "cache"),
        "NORMKERN_ARCH": "sm_90",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        **variables,
    }
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    output = result.stdout + result.stderr
    assert bool(result.returncode) == fails, output
    return output
