"""Which nodes of a float32 model have to stay in float32, from the values that it was seen with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing.summaries import Summary
from onnxscript_nanfix.graphs.retyping import takes
from onnxscript_nanfix.graphs.typing import MOVING, dtypes_of, float_dtype, reads, subgraphs

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_LARGEST, _SMALLEST = 65504.0, 2.0**-14
# How many times larger or smaller than in calibration a value may turn out.
HEADROOM = 4.0

PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention", "LSTM", "GRU", "RNN"}
# What a mask value or an epsilon may pass through unchanged, or nearly so.
_CARRYING = MOVING | set("Where Add Sub Sum Neg Min Max Clip".split())
_SINGULAR = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0}
_COUNTING = {"Sin", "Cos", "Floor", "Ceil", "Round", "Range", "Resize", "Mod"}

OVERFLOW = "a value comes near the largest float16"
UNDERFLOW = "a value is too small for float16"
MASK = "a constant, such as a mask's, is beyond float16"
EPSILON = "a constant, such as an epsilon, would be lost"
COUNT = "it computes with positions or sizes"
NO_FORM = "it has no float16 form, or has subgraphs"
BETWEEN = "it only moves data between float32 nodes"


def _is_constant(value: ir.Value) -> bool:
    source = value.producer()
    return value.is_initializer() or (source is not None and source.op_type.startswith("Constant"))


def _is_square(node: ir.Node | None) -> bool:
    return node is not None and (
        node.op_type in ("Pow", "Exp", "ReduceSumSquare")
        or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])
    )


class Plan:
    """`reasons` has the nodes that stay in float32."""

    def __init__(self, model: ir.Model, seen: Mapping[str, Summary]) -> None:
        self._model, self._seen = model, seen
        self.nodes = [
            node for node in model.graph if FLOAT in dtypes_of(node) or any(subgraphs(node))
        ]
        self.reasons: dict[ir.Node, str] = {}
        self._values: dict[ir.Value, str] = {}
        self._squares: set[ir.Value] = set()
        for node in self.nodes:
            self._judge(node)
        self._keep_counts()

    def keep(self, nodes: Iterable[ir.Node | None], reason: str) -> None:
        for node in nodes:
            if node is not None:
                self.reasons.setdefault(node, reason)

    def keep_value(self, value: ir.Value, reason: str) -> None:
        self._values.setdefault(value, reason)
        self.keep([value.producer(), *(node for node, _ in value.uses())], reason)

    def _reason_of(self, value: ir.Value) -> str | None:
        if (seen := self._seen.get(str(value.name))) is None:
            return None
        room = 1 if _is_constant(value) else HEADROOM ** (1 + (value in self._squares))
        if seen.largest * room > _LARGEST:
            return MASK if _is_constant(value) else OVERFLOW
        if 0 < seen.largest < _SMALLEST * room * (1 if _is_constant(value) else 4):
            return EPSILON if _is_constant(value) else UNDERFLOW
        is_nearly_one = seen.low == seen.high and seen.largest != 1 == np.float16(seen.largest)
        return EPSILON if _is_constant(value) and is_nearly_one else None

    def _judge(self, node: ir.Node) -> None:
        inputs, outputs = takes(node, HALF, self._model.opset_imports)
        floats = [i for i, value in enumerate(node.inputs) if float_dtype(value)]
        numbers = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.FLOAT)
        first = floats[:1] and floats[0] not in inputs
        if (
            node.domain
            or any(subgraphs(node))
            or first
            or not (inputs or outputs)
            or dtypes_of(node) != {FLOAT}
        ):
            self.keep([node], NO_FORM)
        elif any(abs(each) > _LARGEST for each in numbers) and node.op_type != "Clip":
            self.keep([node], MASK)

        is_sum = node.op_type in (
            "ReduceSum",
            "ReduceMean",
            "Add",
        ) and not self._squares.isdisjoint(node.inputs)
        self._squares.update(node.outputs if _is_square(node) or is_sum else ())
        for value in filter(float_dtype, (*reads(node), *node.outputs)):
            if reason := self._reason_of(value):
                self.keep_value(value, reason)

        # On other inputs, such as a padded row, the constant itself may come out of these.
        carried = {self._values.get(value) for value in reads(node)}
        if MASK in carried and node.op_type in _CARRYING | {"Mul"}:
            self._keep_outputs(node, MASK)
        elif EPSILON in carried and node.op_type in _CARRYING | {"Sqrt", "Reciprocal", "Pow"}:
            self._keep_outputs(node, EPSILON)
            # What an epsilon is added to matters when it is as small.
            for value in reads(node):
                self._keep_squares_behind(value, EPSILON)

        operand = node.inputs[_SINGULAR[node.op_type]] if node.op_type in _SINGULAR else None
        seen = self._seen.get(str(operand.name)) if operand else None
        if (
            operand
            and seen
            and seen.smallest < _SMALLEST * HEADROOM**2
            and not _is_constant(operand)
        ):
            self.keep_value(operand, UNDERFLOW)
            self._keep_squares_behind(operand, UNDERFLOW)

    def _keep_outputs(self, node: ir.Node, reason: str) -> None:
        for value in filter(float_dtype, node.outputs):
            self.keep_value(value, reason)
            self._values[value] = reason

    def _keep_squares_behind(self, value: ir.Value, reason: str) -> None:
        source = value.producer()
        if source is not None and value in self._squares:
            self.keep([source], reason)
            for each in reads(source):
                self._keep_squares_behind(each, reason)

    def _keep_counts(self) -> None:
        """float16 holds whole numbers only up to 2,048, and a longer input may well exceed that."""
        is_count: dict[ir.Value, bool] = {}
        for node in self.nodes:
            operands = list(filter(float_dtype, reads(node)))
            is_table = node.op_type == "Gather" and operands[0].is_initializer()
            counts = not is_table and all(
                is_count.get(each, each.is_initializer()) for each in operands
            )
            is_count |= dict.fromkeys(node.outputs, counts)
        needed: set[ir.Value] = set()
        for node in reversed(self.nodes):
            to_integer = (
                node.op_type == "Cast"
                and node.outputs[0].dtype
                and node.outputs[0].dtype.is_integer()
            )
            operands = [each for each in reads(node) if float_dtype(each) and is_count.get(each)]
            if not needed.isdisjoint(node.outputs) or to_integer or node.op_type in _COUNTING:
                needed.update(operands)
                is_own = node.op_type != "Resize" and (
                    operands or not needed.isdisjoint(node.outputs)
                )
                self.keep([node] if is_own else [], COUNT)

    def settled(self) -> dict[ir.Node, str]:
        """With the nodes for which float16 would mean only a cast before and a cast after."""
        idle = {node for node in self.nodes if node.op_type in MOVING and node not in self.reasons}
        narrow = [node for node in self.nodes if node not in idle and node not in self.reasons]
        # A table of weights is worth halving even if its rows are cast back.
        tables = [n for n in idle if n.op_type == "Gather" and reads(n)[0].is_initializer()]
        pending, idle = [*narrow, *tables], idle.difference(tables)
        while pending:
            node = pending.pop()
            near = [value.producer() for value in reads(node) if float_dtype(value)]
            near += [
                use.node for value in node.outputs if float_dtype(value) for use in value.uses()
            ]
            for each in (each for each in near if each in idle and each is not None):
                idle.remove(each)
                pending.append(each)
        return self.reasons | dict.fromkeys((node for node in self.nodes if node in idle), BETWEEN)
