"""Whether a kernel's small error can grow large enough to be seen, so that its cure is worth it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import LONGEST_SUM
from onnxscript_nanfix.formulas.marking import is_inside_a_guard
from onnxscript_nanfix.formulas.tracing import known_lengths
from onnxscript_nanfix.graphs.typing import last_length
from onnxscript_nanfix.passes import norms
from onnxscript_nanfix.passes.operands import given_axes, only_reader, small_constant
from onnxscript_nanfix.passes.ranges import Ranges

SUMS = tuple(
    """CumSum Einsum ReduceL1 ReduceL2 ReduceLogSumExp ReduceMean ReduceSum
    ReduceSumSquare""".split()
)
# Along the last axis a plain sum runs in vector lanes, and errs an eighth as much.
_LONGEST_IN_LANES = 4 * LONGEST_SUM
# Within this of 0, an error of 1e-7 in a sigmoid is small beside both it and its distance from 1.
_MIDDLE_OF_SIGMOID = 6
# Within this gap between scores, no weight of a softmax is subnormal.
_NORMAL_GAP = 60
# A term that is smaller doesn't drown an error of 1e-7.
_TINY = 5e-7

_MOVING = set(
    """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split SplitToSequence SequenceAt
    Concat Gather GatherElements GatherND Expand Tile Dropout Cast CastLike Neg""".split()
)
# If their operands are small, these keep them small, and with them their relative error.
_KEEPING = _MOVING | set(
    """Abs Clip CumSum Max Min Mul Pad ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum Relu ScatterElements ScatterND Where""".split()
)
_MAGNIFYING = set("ArgMax ArgMin Log LpNormalization NonZero Reciprocal Sign Sqrt TopK".split())
_COMPARING = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_UNHARMED = ("QuantizeLinear", "Shape", "Size")


def is_long(op_type: str, count: float | None, *, is_last: bool) -> bool:
    """A sum whose length is not known can have any."""
    in_lanes = is_last and op_type in ("ReduceMean", "ReduceSum")
    return count is None or count > (_LONGEST_IN_LANES if in_lanes else LONGEST_SUM)


def _summed_axes(node: ir.Node, rank: int) -> list[int] | None:
    if node.op_type == "Einsum":
        given, arrow, result = node.attributes.get_string("equation", "").partition("->")
        front, dots, back = given.replace(" ", "").partition("...")
        labels = front + "." * (rank - len(front + back) if dots else 0) + back
        kept = result if arrow else [each for each in labels if labels.count(each) == 1] + ["."]
        return [axis for axis, label in enumerate(labels) if label not in kept]
    if (axes := given_axes(node)) is None:
        return None
    if not axes and not node.attributes.get_int("noop_with_empty_axes", 0):
        return list(range(rank))
    return [axis % rank for axis in axes] if rank else []


def _is_over_the_last_axis(node: ir.Node) -> bool:
    if node.op_type != "Einsum" and given_axes(node) == [-1]:
        return True
    shape = node.inputs[0].shape if node.inputs[0] else None
    return shape is not None and _summed_axes(node, len(shape)) == [len(shape) - 1]


def summed_count(node: ir.Node) -> int | None:
    """How many terms each sum of a node has, if that is fixed."""
    if _is_over_the_last_axis(node):
        length = last_length(node.inputs[0])
        is_mean = node.op_type == "ReduceMean"
        return norms.width_after(node) if length is None and is_mean else length
    lengths = known_lengths(node.inputs[0]) if node.inputs[0] else None
    if lengths is None or (axes := _summed_axes(node, len(lengths))) is None:
        return None
    known = [each for axis in axes if (each := lengths[axis]) is not None]
    return math.prod(known) if len(known) == len(axes) else None


def _is_long_sum(node: ir.Node) -> bool:
    return is_long(node.op_type, summed_count(node), is_last=_is_over_the_last_axis(node))


def _others(reader: ir.Node, position: int) -> Iterator[ir.Value]:
    return (each for i, each in enumerate(reader.inputs) if i != position and each is not None)


def _number_beside(reader: ir.Node, position: int) -> float | None:
    numbers = small_constant(next(_others(reader, position), None))
    return numbers[0] if numbers else None


def _magnifies(reader: ir.Node, position: int) -> bool:
    number = _number_beside(reader, position)
    if reader.op_type in _COMPARING:
        return number is None or abs(number) < 1e-3
    if reader.op_type == "Pow":
        return position == 0 and (number is None or number < 1)
    if reader.op_type == "Cast":
        return reader.attributes.get_int("to") == ir.DataType.BOOL
    return position == 1 if reader.op_type == "Div" else reader.op_type in _MAGNIFYING


def _keeps(reader: ir.Node, position: int) -> bool:
    if reader.op_type in ("Add", "Sub", "Sum"):
        number = _number_beside(reader, position)
        return len(reader.inputs) == 1 or (number is not None and abs(number) < _TINY)
    return reader.op_type in _KEEPING or (reader.op_type in ("Div", "Pow") and position == 0)


def _uses_while_small(start: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The readers of a small value, and of all that stays small with it."""
    pending, visited = [start], {start}
    while pending:
        for reader, position in pending.pop().uses():
            # The tests inside a cure magnify nothing, and a second repair must change nothing.
            if reader.domain or is_inside_a_guard(reader.outputs[0].name):
                continue
            yield reader, position
            if _keeps(reader, position):
                pending += [each for each in reader.outputs if each not in visited]
                visited.update(reader.outputs)


def _is_gated(value: ir.Value, ranges: Ranges) -> bool:
    """Whether this is a signal, and not a constant or a share between 0 and 1."""
    if ir.convenience.get_const_tensor(value) is not None:
        return False
    return not (ranges[value].at_least(-0.01) and ranges[value].at_most(1.01))


def _is_sigmoid_seen(node: ir.Node, ranges: Ranges) -> bool:
    """It is not where it only gates a product, and nothing magnifies what that leaves."""
    x = node.inputs[0]
    if x and ranges[x].at_least(-_MIDDLE_OF_SIGMOID) and ranges[x].at_most(_MIDDLE_OF_SIGMOID):
        return False
    pending, visited = [node.outputs[0]], set(node.outputs)
    while pending:
        if (value := pending.pop()).is_graph_output():
            return True
        for reader, position in value.uses():
            op_type = "" if reader.domain else reader.op_type
            # A second repair must look through what the first has put behind a node.
            is_its_guard = op_type == "Where" and is_inside_a_guard(value.name)
            if op_type == "Mul" and _is_gated(next(_others(reader, position)), ranges):
                if any(_magnifies(*use) for use in _uses_while_small(reader.outputs[0])):
                    return True
            elif op_type in _MOVING | {"Add", "Sub", "Mul"} or is_its_guard:
                pending += [each for each in reader.outputs if each not in visited]
                visited.update(reader.outputs)
            elif op_type not in _UNHARMED:
                return True
    return False


def _is_softmax_seen(node: ir.Node, ranges: Ranges) -> bool:
    """A weight of 0 in place of a subnormal one shows in its log, or times an infinity."""
    x = node.inputs[0]
    if x and ranges[x].high - ranges[x].low < _NORMAL_GAP:
        return False
    cast = only_reader(node.outputs[0], "Cast")
    if cast and cast.attributes.get_int("to") == ir.DataType.FLOAT16:
        # Such a weight is 0 there anyway.
        return False
    for reader, position in _uses_while_small(node.outputs[0]):
        if reader.op_type in ("Einsum", "MatMul", "Mul"):
            if any(ranges[each].inf for each in _others(reader, position)):
                return True
        elif reader.op_type != "ArgMax" and _magnifies(reader, position):
            return True
    return False


def is_seen(node: ir.Node, ranges: Ranges) -> bool:
    if node.op_type == "Sigmoid":
        return _is_sigmoid_seen(node, ranges)
    if node.op_type == "Softmax":
        return _is_softmax_seen(node, ranges)
    if node.op_type == "Einsum" and len(node.inputs) > 1:
        return False
    return node.op_type in SUMS and _is_long_sum(node)
