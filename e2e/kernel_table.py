"""Write targets/kernels.json from the registries of ONNX Runtime.

The argument is a folder with a folder for each older version. An integer kernel counts if all
have it.
"""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from onnxscript_nanfix.targets import kernels

PATH = Path(kernels.__file__).with_suffix(".json")
OPSETS = range(18, 26)


def registry():
    found = collections.defaultdict(lambda: collections.defaultdict(set))
    for kernel in runtime.get_all_opkernel_def():
        if kernel.provider != "CPUExecutionProvider" or kernel.domain not in ("", "ai.onnx"):
            continue
        for opset in (each for each in OPSETS if onnx.defs.has(kernel.op_name, each)):
            schema, (first, last) = (
                onnx.defs.get_schema(kernel.op_name, opset),
                kernel.version_range,
            )
            formals = [each.type_str for each in schema.inputs[kernel.op_name == "Where" :]]
            is_open = last > 1000 and first == schema.since_version
            if formals and (is_open or first <= schema.since_version <= last < 1000):
                types = kernel.type_constraints.get(formals[0], ())
                found[kernel.op_name][opset].update(
                    t[7:-1] for t in types if t.startswith("tensor(")
                )
    return {name: {n: sorted(types) for n, types in each.items()} for name, each in found.items()}


def older_registry(folder):
    code = f"import json, {__spec__.name} as m; print(json.dumps(m.registry()))"
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def text(older):
    found = registry()
    for name, by_opset in found.items():
        # An older version has no kernel at all for a later opset, and doesn't load such a model.
        for opset, types in by_opset.items():
            known = (each.get(name, {}).get(str(opset)) for each in older)
            common = set(types).intersection(*filter(None, known))
            # No other dtype can stand in for a float, so those go by the newest version.
            by_opset[opset] = common | {
                each for each in types if "float" in each or each == "double"
            }
    lines = []
    for name, by_opset in sorted(found.items()):
        changes = {}
        for opset, types in sorted(by_opset.items()):
            if types and types != by_opset.get(opset - 1):
                changes[opset] = " ".join(
                    sorted(t for t in types if t[-1:].isalnum() and "float8" not in t)
                )
        lines += [f'"{name}": {json.dumps(changes)}'] * bool(changes)
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    PATH.write_text(text(list(map(older_registry, Path(sys.argv[1]).iterdir()))), "utf-8")
