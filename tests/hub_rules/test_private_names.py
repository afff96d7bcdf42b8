"""PyTorch's private names stay in the few modules that say that they use them."""

import ast
import re

from ci_tools import ROOT

PACKAGE = ROOT / "torch-ext/normkern"
MARK = "PyTorch's private names"
# These two read and rewrite PyTorch's modules, which its public names are not enough for.
EXEMPT = ("patching", "_probe")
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
        if name.parts[0] not in EXEMPT and (found := private_names(tree)):
            assert MARK in (ast.get_docstring(tree) or ""), f"{name} uses {found}"
            users.add(name.as_posix())
    assert "_dispatch/private.py" in users
