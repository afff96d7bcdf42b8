"""PyTorch's private names stay in the few modules that say that they use them."""

import ast
import re
import subprocess
import sys

from ci_tools import ROOT

PACKAGE = ROOT / "torch-ext/normkern"
MARK = "PyTorch's private names"
PRIVATE = re.compile(r"^(torch|Tensor)(\.\w+)*\._[^_]|\._(schema|version|base|op_dk|handle)$")


def private_names(tree):
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 0:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, (ast.Attribute, ast.alias)):
            names.append(ast.unparse(node))
    return [name for name in names if PRIVATE.search(name)]


def test_only_marked_modules_use_them():
    users = set()
    for path in PACKAGE.rglob("*.py"):
        name, tree = path.relative_to(PACKAGE), ast.parse(path.read_text())
        if found := private_names(tree):
            assert MARK in (ast.get_docstring(tree) or ""), f"{name} uses {found}"
            users.add(name.as_posix())
    assert "_dispatch/private.py" in users


WITHOUT_DYNAMO = """
import sys, torch
del torch._C._dynamo.eval_frame
sys.modules["torch._C._dynamo"] = sys.modules["torch._C._dynamo.eval_frame"] = None
sys.path.insert(0, sys.argv[1])
import normkern
print(normkern.rmsnorm(torch.full((1, 2), 3.0), eps=0.0).tolist())
"""


def test_the_plain_ops_need_none_of_dynamos():
    command = [sys.executable, "-c", WITHOUT_DYNAMO, PACKAGE.parent]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout == "[[1.0, 1.0]]\n", run.stderr
