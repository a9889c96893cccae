"""Write docs/runtimes.md, the matrix of operator by runtime."""

import importlib.metadata
from pathlib import Path

import onnxruntime

import onnxscript_nanfix as nanfix
from e2e.runtimes import NODES, RUNTIMES
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

PACKAGES = {"OpenVINO": "openvino", "TVM": "apache-tvm"}
PROVIDERS = {"CUDA": "CUDAExecutionProvider", "TensorRT": "TensorrtExecutionProvider"}


def outcome(node, model, runner):
    try:
        return "wrong" if node.problem(runner.load(model)) else "right"
    except Exception:
        return "error"


def main():
    columns = {f"ONNX Runtime {onnxruntime.__version__}, CPU": OnnxRuntime()}
    for name, package in PACKAGES.items():
        columns[f"{name} {importlib.metadata.version(package)}"] = RUNTIMES[name]
    for name, provider in PROVIDERS.items():
        available = provider in onnxruntime.get_available_providers()
        columns[name] = OnnxRuntime(provider) if available else None

    lines = [
        "# Operators by runtime",
        "",
        "Written by `nox -s runtimes`. Each cell gives the bare node, then the node after",
        '`repair(target="portable")`: float32, opset 18, on an x86-64 CPU. The input has a NaN',
        "at each of 17 positions and rows of infinities, and the right values come from NumPy.",
        "",
        f"| Node | {' | '.join(columns)} |",
        "| --- " * (len(columns) + 1) + "|",
    ]
    for name, node in NODES.items():
        models = (node.model(), nanfix.repair(node.model(), target="portable"))
        cells = [
            " → ".join(outcome(node, model, runner) for model in models) if runner else "not run"
            for runner in columns.values()
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    Path("docs/runtimes.md").write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
