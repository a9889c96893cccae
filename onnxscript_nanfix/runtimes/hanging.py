"""Keep a NaN from the scatters that never return once the place that they update holds one.

The kernels of ONNX Runtime's CUDA provider retry until a place equals what was read from it.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.files import protos
from onnxscript_nanfix.graphs.building import Builder, one_or_raise
from onnxscript_nanfix.graphs.marks import GUARDED_AGAINST
from onnxscript_nanfix.graphs.typing import flattened, float_dtype

REDUCTIONS = ("mul", "max", "min")
_SCATTERS = ("ScatterElements", "ScatterND")
_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
# A runtime's error has the name of the node that failed, so that name is the message.
_MESSAGE = "<<Not run: a NaN reaches the {} '{}', whose CUDA kernel would never return>>"
_STOP = re.compile(_MESSAGE.format(r"(\w+)", "(.*?)"))


class Stop(NamedTuple):
    op_type: str
    node: str
    text: str


def stop_of(error: Exception) -> Stop | None:
    """Where a model `with_stops` has raised, if that is what the error is."""
    found = _STOP.search(str(error))
    return found and Stop(found[1], found[2], found[0].strip("<>"))


def _is_exposed(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _SCATTERS:
        return False
    is_guarded = "hang" in node.metadata_props.get(GUARDED_AGAINST, "").split()
    return node.attributes.get_string("reduction") in REDUCTIONS and not is_guarded


def _exposed(model: onnx.ModelProto | ir.Model) -> tuple[ir.Model | None, list[ir.Node]]:
    """A copy of the model and those of its scatters, if it has any that no guard stands before."""
    if isinstance(model, ir.Model):
        bodies = (model.graph, *model.functions.values())
        op_types = {node.op_type for body in bodies for node in body.all_nodes()}
    else:
        op_types = {
            n.op_type for b in protos.bodies([model.graph, *model.functions]) for n in b.node
        }
    if op_types.isdisjoint(_SCATTERS):
        return None, []
    copy = flattened(model)
    return copy, [n for n in copy.graph.all_nodes() if _is_exposed(n) and float_dtype(n.inputs[0])]


def has_exposed_scatter(model: onnx.ModelProto | ir.Model) -> bool:
    return bool(_exposed(model)[1])


def _meets_a_nan(build: Builder, node: ir.Node) -> ir.Value:
    """For each place, whether some order of the updates has one find a NaN there."""
    data, indices, updates = (each for each in node.inputs if each is not None)
    dtype = data.dtype
    assert dtype is not None
    axis = {name: each for name, each in node.attributes.items() if name == "axis"}

    def op(op_type: str, *inputs: ir.Value | float) -> ir.Value:
        values = (x if isinstance(x, ir.Value) else build.constant(x, _FLOAT) for x in inputs)
        return build.op(op_type, None, *values)

    def filled(x: ir.Value, number: float) -> ir.Value:
        return op("Expand", number, op("Shape", x))

    def added(into: ir.Value, terms: ir.Value) -> ir.Value:
        return build.op(node.op_type, _FLOAT, into, indices, terms, **axis, reduction="add")

    def logs(x: ir.Value) -> ir.Value:
        wide = x if dtype == ir.DataType.DOUBLE else build.cast(x, _FLOAT)
        return build.cast(op("Log", op("Abs", wide)), _FLOAT)

    count = added(filled(data, 0), filled(updates, 1))
    is_there = op("And", op("IsNaN", build.cast(data, _FLOAT)), op("Greater", count, 0))
    if node.attributes.get_string("reduction") != "mul":
        return is_there
    # A product makes a NaN of 0 and an infinity, either of which it may reach on its way.
    both = logs(data), logs(updates)
    up = added(*(op("Where", op("Less", each, 0), 0, each) for each in both))
    down = added(*(op("Where", op("Greater", each, 0), 0, each) for each in both))
    is_zero = op("And", op("Equal", down, -math.inf), op("Greater", up, math.log(dtype.max)))
    is_infinite = op("And", op("Equal", up, math.inf), op("Less", down, math.log(dtype.tiny)))
    is_made = op("Or", op("IsNaN", up), op("Or", is_zero, is_infinite))
    return op("Or", is_there, op("And", is_made, op("Greater", count, 1)))


def with_stops(model: onnx.ModelProto | ir.Model) -> onnx.ModelProto | ir.Model:
    """The model, or a copy that raises in front of each such scatter where it would hang."""
    copy, scatters = _exposed(model)
    if copy is None or not scatters:
        return model
    for node in scatters:
        build, data = Builder(), node.inputs[0]
        assert data is not None
        flags = build.cast(_meets_a_nan(build, node), _FLOAT)
        # With the axes kept, since the CUDA provider refuses to drop an empty one.
        total = build.op("ReduceSum", _FLOAT, flags)
        fails = build.op("Greater", _BOOL, total, build.constant(0, _FLOAT))
        message = _MESSAGE.format(node.op_type, node.name or node.outputs[0].name)
        one = one_or_raise(build, build.cast(fails, ir.DataType.INT64), message)
        passed = build.op("Mul", data.dtype, data, build.cast(one, data.dtype))
        node.prepend(build.nodes)
        node.replace_input_with(0, passed)
    return common.NameFixPass()(copy).model
