"""Imports point up the list of layers, and those above `ops` work without torch."""

import ast
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import onnxscript_nanfix as nanfix

LAYERS = "_errors _upstream files graphs runtimes formulas guards targets passes comparing".split()
LAYERS += "measuring precision ops refusals exporter checking cli __main__".split()
ROOT = Path(nanfix.__file__).parent


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == nanfix.__name__)


@pytest.mark.parametrize("layer", [each.name for each in pkgutil.iter_modules([str(ROOT)])])
def test_imports_point_up(layer):
    for path in [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]:
        assert set(imported_layers(path)) <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_the_upper_layers_load_without_torch():
    modules = pkgutil.walk_packages([str(ROOT)], f"{nanfix.__name__}.")
    names = [m.name for m in modules if m.name.split(".")[1] in LAYERS[: LAYERS.index("ops")]]
    code = f"import sys; sys.modules['torch'] = None; import {', '.join(names)}"
    subprocess.run([sys.executable, "-c", code], check=True)
