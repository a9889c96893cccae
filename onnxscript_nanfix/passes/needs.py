"""The symptoms that a node needs no guard against, since no value that shows them can matter."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxscript_nanfix.graphs.typing import last_length
from onnxscript_nanfix.passes import norms
from onnxscript_nanfix.passes.attention import tokens
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.targets import Target

# By symptom, the special values that it shows on.
_CAUSES = {
    "nan": {"nan"},
    "hang": {"nan"},
    "inf": {"inf"},
    "stray": {"inf"},
    "zero": {"nan", "inf"},
    "bound": {"nan", "inf"},
}
# By operator, a symptom that `_is_modest` rules out.
_OF_ITS_OWN = {
    "ConvTranspose": "spreads",
    "GlobalMaxPool": "inf",
    "LogSoftmax": "offset",
    "MaxPool": "inf",
    "QuantizeLinear": "wraps",
    "ReduceMax": "digits",
    "ReduceMin": "digits",
}
# Added to this, the logarithm of a sum loses 4 bits.
_HARMLESS_OFFSET = 16
_LONGEST_GATE = 3
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def are_provable(op_type: str, symptoms: set[str]) -> bool:
    """Whether the ranges can rule any of them out. The others show on ordinary values."""
    return not symptoms.isdisjoint([*_CAUSES, _OF_ITS_OWN.get(op_type)])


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


def _special_values(node: ir.Node, ranges: Ranges) -> set[str]:
    """Those of "nan" and "inf" that can reach the node."""
    # The results count too: a NaN that a node makes from an infinity may be the one that it loses.
    values = (*node.inputs, *node.outputs)
    if node.op_type == "Attention":
        values = (*node.inputs[:2], *node.inputs[4:5])
    found: set[str] = set()
    for value in filter(None, values):
        found |= {"nan"} if ranges[value].nan else set()
        found |= {"inf"} if ranges[value].inf else set()
        if len(found) == 2:
            break
    if node.op_type == "Attention" and found:
        # An infinity in a query or a key makes a NaN score.
        found.add("nan")
    x = node.inputs[0]
    if node.op_type == "TopK" and x and x.dtype and ranges[x].size >= float(x.dtype.max):
        # Its padding ties with the largest finite value.
        found.add("inf")
    return found


def _is_modest(node: ir.Node, ranges: Ranges) -> bool:
    """Whether the operands stay clear of the values at which the node's kernel fails."""
    x, other = (*node.inputs, None)[:2]
    if x is None:
        return False
    if node.op_type == "ConvTranspose":
        return other is not None and not ranges[other].nan
    if node.op_type == "QuantizeLinear":
        steps = 2**30 * (0 if other is None else ranges[other].low)
        return not ranges[x].inf and ranges[x].size < steps
    if node.op_type.endswith("MaxPool"):
        return not ranges[x].minus_inf and not ranges[node.outputs[0]].minus_inf
    if node.op_type == "LogSoftmax":
        return ranges[x].size <= _HARMLESS_OFFSET
    return x.dtype == ir.DataType.INT64 and ranges[x].size <= 2**53


def beyond_the_ranges(node: ir.Node, ranges: Ranges) -> set[str]:
    found = {"nan"} if _is_gate(node, ranges) else set()
    if node.op_type == "Clip" and not any(each and ranges[each].nan for each in node.inputs[1:]):
        found.add("bound")
    if node.op_type in _OF_ITS_OWN and _is_modest(node, ranges):
        found.add(_OF_ITS_OWN[node.op_type])
    if node.op_type == "ConvTranspose":
        # It has no other symptom, and its input's range need not be worked out.
        return found
    if node.op_type == "Attention" and tokens.nan_shows_anyway(node, ranges):
        found.add("nan")
    reaching = _special_values(node, ranges)
    return found | {symptom for symptom, causes in _CAUSES.items() if reaching.isdisjoint(causes)}


def _readers(node: ir.Node, *skipped: str) -> Iterator[ir.Node]:
    for reader in node.outputs[0].consumers():
        yield from _readers(reader, *skipped) if reader.op_type in skipped else [reader]


def _is_in_a_gelu(tanh: ir.Node) -> bool:
    """Whether it goes on as in x * (1 + tanh(...))."""
    sums = (each for each in _readers(tanh, "Cast") if each.op_type == "Add")
    return any(reader.op_type == "Mul" for each in sums for reader in _readers(each, "Cast"))


def _feeds_integer_products(quantize: ir.Node) -> bool:
    readers = _readers(quantize, "DequantizeLinear")
    return any(each.op_type.removeprefix("QLinear") in _PRODUCTS for each in readers)


def _is_pooled_by_cudnn(node: ir.Node) -> bool:
    """That keeps a NaN. The provider has a kernel of its own for indices and for dilations."""
    is_plain = set(node.attributes.get_ints("dilations", ())) <= {1}
    return node.op_type == "MaxPool" and is_plain and not any(y.name for y in node.outputs[1:])


def ruled_out(node: ir.Node, ranges: Ranges | None, target: Target) -> set[str]:
    found = beyond_the_ranges(node, ranges) if ranges else set()
    if node.op_type in ("Gelu", "Tanh") and (last_length(node.inputs[0]) or 1) % 2 == 0:
        found.add("pairs")
    if node.op_type == "Tanh" and not _is_in_a_gelu(node):
        found.add("pairs")
    if node.op_type == "QuantizeLinear" and _feeds_integer_products(node):
        # The specification gives a NaN no integer, and a guard would bring floats into the file.
        found.add("nan")
    if target.is_cuda and _is_pooled_by_cudnn(node):
        found.add("nan")
    # The runtime never runs the nodes of a norm that it fuses, and a guard would stop the fusion.
    if (target.fuses_norms and norms.is_fused(node)) or norms.meets_infinity_only_beside_nan(node):
        found.add("inf")
    if target.fuses_norms and node.op_type == "ReduceMean" and norms.is_mean_fused(node):
        found.add("finite")
    return found
