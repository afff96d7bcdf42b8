"""Makes `import normkern` give the tests a Hub variant, loaded through `get_kernel`."""

import importlib
import os
import pkgutil
import sys
from pathlib import Path


def import_as_normkern():
    """The variant that LOCAL_KERNELS names, now importable as normkern; None if it names none."""
    repos = (entry.partition("=")[0] for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
    repo = next((repo for repo in repos if repo.endswith("/normkern")), None)
    if repo is None:
        return None
    from kernels import get_kernel

    variant = get_kernel(repo, version=1, trust_remote_code=True)
    sys.modules["normkern"] = variant
    # Every submodule too, or `import normkern.x` would run x a second time under that name.
    for module in pkgutil.walk_packages(variant.__path__, f"{variant.__name__}."):
        if not module.name.endswith("__main__"):
            alias = module.name.replace(variant.__name__, "normkern", 1)
            sys.modules[alias] = importlib.import_module(module.name)
    return variant


def kind_of(variant):
    return "prebuilt" if any(Path(variant.__file__).parent.glob("*.so")) else "jit"


def foreign_modules(variant):
    """The imported normkern modules that do not come from `variant`."""
    folder = Path(variant.__file__).parent
    return [
        name
        for name, module in sys.modules.items()
        if name.partition(".")[0] == "normkern" and folder not in Path(module.__file__).parents
    ]
