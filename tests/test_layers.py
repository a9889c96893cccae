"""Imports point up the list of layers, and those above `capture` work without torch."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import onnxscript_nanfix as nanfix

LAYERS = "_errors _upstream files graphs runtimes formulas guards targets passes comparing".split()
LAYERS += "repairing measuring diagnosing float16".split()
LAYERS += "capture branching ops exporting checking cli __main__".split()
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
    names = [m.name for m in modules if m.name.split(".")[1] in LAYERS[: LAYERS.index("capture")]]
    code = f"import sys; sys.modules['torch'] = None; import {', '.join(names)}"
    subprocess.run([sys.executable, "-c", code], check=True)


def nodes_in(folder):
    for path in ROOT.glob(f"{folder}**/*.py"):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def imported_names(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_a_translation_reads_neither_the_fx_graph_nor_a_target():
    allowed = "formulas graphs ops capture.torchlib capture.complex_nodes.ComplexCall".split()
    prefixes = tuple(f"{nanfix.__name__}.{each}" for each in allowed)
    # The ways from a value to its node, its neighbours, and the tracer's target.
    ways = {"producer", "uses", "consumers", "graph", "users", "all_input_nodes", "target"}
    for path, node in nodes_in("ops/"):
        for name in imported_names(node):
            assert name.partition(".")[0] != "torch", (path, name)
            assert name.startswith(prefixes) or not name.startswith(nanfix.__name__), (path, name)
        if path.name != "_declaration.py":
            assert not (isinstance(node, ast.Attribute) and node.attr in ways), (path, node.lineno)
        assert not (isinstance(node, ast.Constant) and node.value in ("node", "val")), path


def test_only_capture_patches_torch_or_uses_its_private_names():
    for path, node in nodes_in(""):
        for name in imported_names(node):
            assert not name.startswith("unittest"), path
            assert "capture" in path.parts or not re.match(r"torch\b.*\._", name), path
        if isinstance(node, ast.Name) and node.id == "setattr" and "capture" in path.parts:
            assert path.name == "patching.py"
