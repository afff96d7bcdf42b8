"""Each C++ kernel has the signature of its Python schema.

torch's stable ABI passes every argument as 64 untyped bits and checks nothing, so a mismatch would
otherwise show only on a GPU, as a crash or a wrong value.
"""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from normkern._jit.flags import TORCH_LINK, compile_flags
from normkern._jit.sources import own_sources
from normkern._ops import add_op_namespace_prefix, ops

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
WRITTEN_IN_PYTHON = {"routed_experts_backward", "quantize_and_multiply"}


def spell(arguments):
    kinds = (str(argument.type) for argument in arguments)
    return "".join(kind.replace("Optional[", "optional ").replace("]", "") + " " for kind in kinds)


def schemas():
    prefix = add_op_namespace_prefix("")
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix))
    for name in {name.removeprefix(prefix).partition(".")[0] for name in names} - WRITTEN_IN_PYTHON:
        schema = getattr(ops, name).default._schema
        yield f"{name}:{spell(schema.arguments)}-> {spell(schema.returns)}"


def test_kernels_and_schemas_agree(tmp_path):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    sources = own_sources()
    units = [unit for units in sources.units.values() for unit in units if unit.is_binding]
    files = [unit.path for unit in units if b"STABLE_TORCH_LIBRARY" in sources.files[unit.path]]
    torch_folder = str(Path(torch.__file__).parent)
    flags = [flag.replace(TORCH_LINK, torch_folder) for flag in compile_flags(units[0], [])]
    (tmp_path / "main.cpp").write_text("int main() {}\n")
    # No kernel is ever called, so the linker drops them all, and needs neither torch nor CUDA.
    lean = ["-O0", "-w", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    program = tmp_path / "program"
    command = [compiler, f"-I{HERE / 'signatures'}", *flags, *lean, *files, tmp_path / "main.cpp"]
    subprocess.run([*command, "-o", program], cwd=ROOT, check=True)

    kernels = subprocess.check_output([program], text=True).splitlines()
    assert sorted(kernels) == sorted(schemas())
