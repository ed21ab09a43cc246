"""Imports run one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import bayesclick

ROOT = Path(bayesclick.__file__).parent
LAYERS = [
    {"errors"},
    {"files"},
    {"data", "distributions", "nn"},
    {"inference"},
    {"results", "example"},
    {"models", "plots"},
    {"experiments", "cli"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


@pytest.mark.parametrize(
    "layer", sorted({path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py")})
)
def test_a_layer_imports_only_from_below(layer):
    own = layer.removesuffix(".py")
    for path in [ROOT / layer] if own != layer else (ROOT / layer).rglob("*.py"):
        modules = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                modules += [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
        for module in modules:
            if module.startswith("bayesclick.") and (other := module.split(".")[1]) in HEIGHT:
                assert other == own or HEIGHT[other] < HEIGHT[own], f"{path} imports {module}"


def test_reading_a_log_does_not_load_torch():
    code = "import sys, bayesclick as bc; bc.read_log; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
