"""The package follows the Hub's rules for Python, under which any client can load it."""

import ast
import inspect
import subprocess

import pytest
import torch
from ci_tools import ROOT, installed

import normkern

PACKAGE = ROOT / "torch-ext/normkern"
MODULES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
# A function that is handed one of their objects may import them.
LIBRARIES = ("transformers", "diffusers", "safetensors")
REGISTRATIONS = {
    "custom_op",
    "triton_op",
    "register_autograd",
    "register_fake",
    "register_kernel",
    "register_torch_dispatch",
    "register_vmap",
}


def nodes(tree, *kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def called_name(node):
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def uses_of_other_packages(tree):
    """Statements that repeat a module's absolute imports, and what it reads from those modules."""
    imports = [
        f"from {node.module} import {alias.name}"
        for node in nodes(tree, ast.ImportFrom)
        for alias in node.names
        if node.level == 0 and node.module != "__future__"
    ]
    whole = [alias.name for node in nodes(tree, ast.Import) for alias in node.names]
    attributes = [
        f"import {node.value.id}; {ast.unparse(node)}"
        for node in nodes(tree, ast.Attribute)
        if isinstance(node.value, ast.Name) and node.value.id in whole
    ]
    return {*imports, *attributes, *(f"import {name}" for name in whole)}


def package_of(use):
    return use.split()[1].split(".")[0].rstrip(";")


def run_in_bare_python_3_9(code):
    # Without site-packages or the working directory, only the standard library can be imported.
    command = [installed("conda/bin/python3.9"), "-I", "-S", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_python_3_9_compiles_every_module():
    paths = [str(path) for path in MODULES]
    run_in_bare_python_3_9(f"for p in {paths}: compile(open(p, 'rb').read(), p, 'exec')")


def test_absolute_imports_are_of_torch_or_the_standard_library_of_3_9():
    """Its own name counts as another package: the client loads it under a different one."""
    uses = set().union(*map(uses_of_other_packages, MODULES.values()))
    beyond_torch = [use for use in uses if package_of(use) not in ("torch", *LIBRARIES)]
    # One at a time, so that the error quotes the statement.
    run_in_bare_python_3_9(f"for use in {beyond_torch}: exec(compile(use, use, 'exec'))")


def test_only_functions_that_work_on_whole_models_import_the_libraries():
    for path, tree in MODULES.items():
        functions = nodes(tree, ast.FunctionDef) if PACKAGE / "models" in path.parents else []
        allowed = {node for function in functions for node in ast.walk(function)}
        for node in set(nodes(tree, ast.Import, ast.ImportFrom)) - allowed:
            assert package_of(ast.unparse(node)) not in LIBRARIES, path


def test_unions_in_annotations_are_never_evaluated():
    """`int | None` parses in Python 3.9, but raises."""
    for path, tree in MODULES.items():
        annotations = [node.annotation for node in nodes(tree, ast.arg, ast.AnnAssign)]
        annotations += [node.returns for node in nodes(tree, ast.FunctionDef)]
        if any(nodes(annotation, ast.BitOr) for annotation in annotations if annotation):
            assert "from __future__ import annotations" in path.read_text(), path


def test_ops_are_registered_under_the_builds_namespace():
    calls = [call for tree in MODULES.values() for call in nodes(tree, ast.Call)]
    registrations = [call for call in calls if called_name(call) in REGISTRATIONS]
    assert registrations
    for call in registrations:
        assert called_name(call.args[0]) == "add_op_namespace_prefix", ast.unparse(call)


def test_only_what_the_builder_generates_is_imported_from_ops():
    imported = {
        alias.name
        for tree in MODULES.values()
        for node in nodes(tree, ast.ImportFrom)
        for alias in node.names
        if node.module == "_ops"
    }
    assert imported == {"ops", "add_op_namespace_prefix"}


def test_the_layout_is_one_that_the_builder_accepts():
    assert not (PACKAGE / "normkern").exists()
    assert not (ROOT / "torch-ext/registration.h").exists()  # It refuses to overwrite one.


def test_the_public_names_are_a_literal_list():
    """The builder reads them for the card without importing the package."""
    assignments = nodes(MODULES[PACKAGE / "__init__.py"], ast.Assign)
    (value,) = (node.value for node in assignments if ast.unparse(node.targets[0]) == "__all__")
    assert set(ast.literal_eval(value)) <= set(vars(normkern))


def test_the_layers_do_not_import_the_patcher():
    imports = nodes(MODULES[PACKAGE / "layers.py"], ast.ImportFrom)
    assert imports
    assert not [ast.unparse(node) for node in imports if "patching" in ast.unparse(node)]


@pytest.mark.parametrize("name", normkern.layers.__all__)
def test_layers_are_pure(name):
    """`kernelize` takes only `forward`, and binds it to the module that it replaces."""
    layer = getattr(normkern.layers, name)
    assert layer.__bases__ == (torch.nn.Module,)
    assert layer.__init__ is torch.nn.Module.__init__
    assert inspect.isfunction(vars(layer)["forward"])
    assert not inspect.get_annotations(layer)  # On Python 3.14 they are a member.
    members = {member for member in vars(layer) if not member.startswith("__")}
    assert members <= {"forward", "has_backward", "can_torch_compile"}
