"""Single ONNX nodes and exports on real runtimes: ONNX Runtime, OpenVINO and TVM."""

from e2e.guards.nodes import DTYPES, nodes_of
from onnxscript_nanfix.guards._declaration import GUARDS
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.openvino import OpenVino
from onnxscript_nanfix.runtimes.tvm import Tvm
from onnxscript_nanfix.targets import TARGETS

RUNTIMES = {"ONNX Runtime": OnnxRuntime(), "OpenVINO": OpenVino(), "TVM": Tvm()}
NODES = {
    op_type + f", case {number}" * (number > 1): node
    for op_type in sorted(GUARDS)
    if TARGETS["portable"].symptoms(op_type, DTYPES["float32"])
    for number, node in enumerate(nodes_of(op_type), 1)
}
