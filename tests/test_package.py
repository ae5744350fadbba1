"""The public names, and the direction of imports."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import stiefel

SOURCE = Path(stiefel.__file__).parent
# A part may import itself and the parts in lower layers.
LAYERS = [
    {"__main__"},
    {"runner"},
    {"problems"},
    {"testing"},
    {"nn", "optim", "solvers"},
    {"constraints", "penalties"},
    {"_layout"},
    {"manifolds", "_kernel"},
    {"sparse"},
    {"_spmm"},
    {"io", "_linalg", "_pattern"},
    {"_precision", "__version__"},
]


def test_imports_point_one_way():
    depth = {part: i for i, layer in enumerate(LAYERS) for part in layer}
    for file in SOURCE.rglob("*.py"):
        parts = file.relative_to(SOURCE).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and parts[0] in depth:
                used = [node.module.split(".")[0]] if node.module else [a.name for a in node.names]
                assert all(depth[part] > depth[parts[0]] for part in used), (file, used)


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    for name in stiefel.__all__:
        value = getattr(stiefel, name)
        members = value.__all__ if isinstance(value, type(importlib)) else [name]
        assert [m for m in members if f"`{m}`" not in reference] == []


def test_training_loads_no_runner_scipy_or_matplotlib():
    code = (
        "import sys, stiefel; assert 'torch' not in sys.modules;"
        "stiefel.StiefelSGD, stiefel.minimize, stiefel.nn, stiefel.sparse;"
        "print(sorted({'scipy', 'matplotlib', 'stiefel.runner'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
