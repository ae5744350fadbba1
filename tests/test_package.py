"""The public names, and the direction of imports."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import torch

import stiefel

SOURCE = Path(stiefel.__file__).parent
# A part may import itself and the parts in earlier layers.
LAYERS = [
    {"_base", "configs", "__version__"},
    {"_numerics", "io"},
    {"_kernel"},
    {"_maps"},
    {"sparse"},
    {"manifolds"},
    {"constraints", "penalties"},
    {"optim", "solvers"},
    {"nn", "testing", "integrations"},
    {"problems"},
    {"runner"},
    {"__init__", "__main__"},
]


def modules():
    """Each source file's path within the package, and its syntax tree."""
    for file in SOURCE.rglob("*.py"):
        yield file.relative_to(SOURCE).with_suffix("").parts, ast.parse(file.read_text("utf-8"))


def imported_parts(path, tree):
    """The top-level parts of the package that a file imports, in any way."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = ["stiefel", *path][: -node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            names = [[*base, alias.name] for alias in node.names]
        else:
            continue
        yield from (name[1] for name in names if name[0] == "stiefel" and len(name) > 1)


def test_imports_point_one_way():
    depth = {part: i for i, layer in enumerate(LAYERS) for part in layer}
    for path, tree in modules():
        assert path[0] in depth, f"give {path[0]} its place in LAYERS"
        for part in set(imported_parts(path, tree)) - {path[0]}:
            assert depth[part] < depth[path[0]], (path, part)


def test_the_distribution_lists_every_package():
    listed = (SOURCE.parent / "setup.cfg").read_text(encoding="utf-8").split()
    for file in SOURCE.rglob("__init__.py"):
        assert ".".join(file.parent.relative_to(SOURCE.parent).parts) in listed


def test_private_torch_names_stay_in_one_file():
    owners = torch, torch.Tensor, torch.nn.Module(), torch.autograd, torch.nn.modules.conv
    private = {name for owner in owners for name in dir(owner) if re.match("_[^_]", name)}
    for path, tree in modules():
        for node in ast.walk(tree) if path != ("_base", "internals") else ():
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    assert not re.match(r"torch.*\._", f"{node.module}.{alias.name}"), path
            elif isinstance(node, ast.Attribute) and node.attr in private:
                # A subclass of torch's uses the hooks that it overrides.
                assert ast.unparse(node.value) in ("self", "super()"), (path, node.lineno)


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    for name in stiefel.__all__:
        value = getattr(stiefel, name)
        members = value.__all__ if isinstance(value, type(importlib)) else [name]
        assert [m for m in members if f"`{m}`" not in reference] == []


def test_type_checkers_see_the_public_names():
    tree = ast.parse((SOURCE / "__init__.py").read_text("utf-8"))
    (branch,) = (node for node in tree.body if isinstance(node, ast.If))
    seen = {"__package__": "stiefel"}
    exec(compile(ast.Module(branch.body, []), "__init__.py", "exec"), seen)
    assert {name for name in seen if not name.startswith("__")} == set(stiefel.__all__)


def test_training_loads_no_runner_scipy_or_matplotlib():
    code = (
        "import sys, stiefel; assert 'torch' not in sys.modules;"
        "stiefel.StiefelSGD, stiefel.minimize, stiefel.nn, stiefel.sparse;"
        "print(sorted({'chardet', 'scipy', 'matplotlib', 'stiefel.runner'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
