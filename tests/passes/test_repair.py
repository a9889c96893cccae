from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import onnxscript_nanfix as nanfix
from e2e.guards.nodes import probes_of
from onnxscript_nanfix.guards._declaration import GUARDS


@pytest.mark.thorough
def test_four_threads_give_what_one_gives():
    def repair(job):
        node, target = job
        return nanfix.repair(node.model(max(node.opset, 20)), target=target)

    nodes = [
        node
        for op_type in GUARDS
        for node in probes_of(op_type, "float64")[:1]
        if node.witness.x is None
    ]
    jobs = [(node, target) for node in nodes for target in ("onnxruntime", "portable")] * 2
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(repair, jobs))
    assert together == list(map(repair, jobs))


def test_what_it_does_not_touch_stays_as_it_was():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "my": 1]>
        g(float[3] x) => (float[1] y) { a = Add(x, s)  b = Add(a, c)  y = ReduceMax(b) }""")
    values = numpy_helper.from_array(np.float32([2]), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1])), [3])
    model.graph.sparse_initializer.append(sparse)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    model.graph.node.insert(0, helper.make_node("Odd", ["x"], ["o"], domain="my", text=b"\xff"))
    for key in "ba":
        model.graph.node[2].metadata_props.add(key=key, value="")
    model.graph.value_info.append(helper.make_tensor_value_info("b", 1, [3]))
    model.graph.quantization_annotation.add(tensor_name="a")
    model.training_info.add().algorithm.name = "step"

    repaired = nanfix.repair(model)
    assert len(repaired.graph.node) > len(model.graph.node)
    del repaired.graph.node[4:], model.graph.node[4:]
    assert repaired.SerializeToString() == model.SerializeToString()
