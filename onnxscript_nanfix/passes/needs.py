"""The symptoms that a node needs no guard against, since no value that shows them can matter."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_nanfix.passes import norms
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.targets import Target

# The other symptoms show on ordinary values.
PROVABLE = frozenset(["nan", "inf", "zero", "bound"])
_LONGEST_GATE = 3


def _unscaled(value: ir.Value, ranges: Ranges) -> ir.Value:
    """The value before any finite factors other than 0, which is NaN in just the same places."""
    while (node := value.producer()) and not node.domain and node.op_type in ("Mul", "Div"):
        a, b = node.inputs
        if a is None or b is None:
            break
        if _is_factor(b, ranges):
            value = a
        elif node.op_type == "Mul" and _is_factor(a, ranges):
            value = b
        else:
            break
    return value


def _is_factor(value: ir.Value, ranges: Ranges) -> bool:
    is_stored = ir.convenience.get_const_tensor(value) is not None
    return is_stored and bool(ranges[value].number)


def _is_gate(node: ir.Node, ranges: Ranges) -> bool:
    """Whether the result only goes on to meet the node's own operand, as in x * sigmoid(x)."""
    if node.op_type not in ("Erf", "Sigmoid", "Tanh", "HardSigmoid") or node.inputs[0] is None:
        return False
    x, value = _unscaled(node.inputs[0], ranges), node.outputs[0]
    for _ in range(_LONGEST_GATE):
        if value.is_graph_output() or len(value.uses()) != 1:
            return False
        (reader,) = value.consumers()
        if reader.domain or reader.op_type not in ("Add", "Mul"):
            return False
        if any(each and _unscaled(each, ranges) is x for each in reader.inputs):
            return True
        value = reader.outputs[0]
    return False


def beyond_the_ranges(node: ir.Node, ranges: Ranges) -> set[str]:
    found = {"nan"} if _is_gate(node, ranges) else set()
    if node.op_type == "Clip" and not any(each and ranges[each].nan for each in node.inputs[1:]):
        found.add("bound")
    nan = inf = False
    # The results count too: a NaN that a node makes from an infinity may be the one that it loses.
    for value in (*node.inputs, *node.outputs):
        if value is not None:
            nan, inf = nan or ranges[value].nan, inf or ranges[value].inf
        if nan and inf:
            return found
    return found | ({"inf"} if nan else {"nan"} if inf else {*PROVABLE})


def ruled_out(node: ir.Node, ranges: Ranges | None, target: Target) -> set[str]:
    found = beyond_the_ranges(node, ranges) if ranges else set()
    # The runtime never runs the Sqrt of a norm that it fuses, and a guard would stop the fusion.
    return found | {"inf"} if target.fuses_norms and norms.is_fused(node) else found
