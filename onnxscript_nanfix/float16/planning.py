"""Which nodes of a float32 model have to stay in float32, from the values that it was seen with."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing.summaries import Summary
from onnxscript_nanfix.float16 import flows
from onnxscript_nanfix.float16.feedback import RECURRENT
from onnxscript_nanfix.graphs.retyping import takes
from onnxscript_nanfix.graphs.signatures import signature
from onnxscript_nanfix.graphs.typing import (
    MOVING,
    dtypes_of,
    float_dtype,
    is_control_flow,
    subgraphs,
)
from onnxscript_nanfix.passes import norms, visibility
from onnxscript_nanfix.runtimes import inner_overflows

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_LARGEST, _SMALLEST = 65504.0, 2.0**-14
# How many times larger or smaller than in calibration a value may turn out.
HEADROOM = 4.0

PRODUCTS = RECURRENT | set(
    """MatMul Gemm Conv ConvTranspose Einsum Attention FusedMatMul FusedGemm FusedConv
    GemmFastGelu""".split()
)
# What a mask value or an epsilon may pass through unchanged, or nearly so.
_CARRYING = MOVING | set("Where Add Sub Sum Neg Min Max Clip".split())
_SINGULAR = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0}
_TAKING_SHAPES = {"Reshape", "Expand", "Slice", "Tile", "Pad", "Split", "Resize", "TopK", "Gather"}
_FILLING, _SHRINKING = {"ConstantOfShape", "Range"}, {"Sqrt", "Log"}
_COUNTING = {"Sin", "Cos", "Floor", "Ceil", "Round", "Range", "Resize", "Mod"}

OVERFLOW = "a value comes near the largest float16"
INSIDE = "a sum or a variance inside its kernel may be beyond float16"
UNDERFLOW = "a value is too small for float16"
MASK = "a constant, such as a mask's, is beyond float16"
EPSILON = "a constant, such as an epsilon, would be lost"
COUNT = "it computes with positions or sizes"
NO_FORM = "it has no float16 form"
STATE = "it carries state from step to step, where rounding would add up"
BETWEEN = "it only moves data between float32 nodes"


def _is_constant(value: ir.Value) -> bool:
    source = value.producer()
    return value.is_initializer() or (source is not None and source.op_type.startswith("Constant"))


def _operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def is_table(node: ir.Node) -> bool:
    return node.op_type == "Gather" and _operands(node)[0].is_initializer()


def _in_order(graph: ir.Graph) -> Iterator[ir.Node]:
    """A node with subgraphs comes before their nodes, and again after them."""
    for node in graph:
        yield node
        for inner in subgraphs(node):
            yield from _in_order(inner)
            yield node


def _is_square(node: ir.Node | None) -> bool:
    return node is not None and (
        node.op_type in ("Pow", "Exp", "ReduceSumSquare")
        or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])
    )


def work(node: ir.Node, seen: Mapping[str, Summary]) -> float:
    """The multiplications of a product."""
    values = (*node.inputs[:2], node.outputs[0])
    is_seen = all(v is not None and v.name in seen for v in values)
    if node.op_type not in PRODUCTS or len(node.inputs) < 2 or not is_seen:
        return 0
    a, b, result = (seen[str(each.name)].shape for each in values if each is not None)
    if "Conv" in node.op_type:
        return math.prod(a if node.op_type == "ConvTranspose" else result) * math.prod(b[1:])
    if node.op_type in RECURRENT:
        return math.prod(a[:2]) * math.prod(b)
    is_transposed = node.attributes.get_int("transA", 0) and len(a) > 1
    return math.prod(result) * (a[-1 - is_transposed] if a else 1)


class Plan:
    """`reasons` has the nodes that stay in float32.

    Args:
        reached: The names of the nodes that were run. The others stay as they were given.
        halves: The names of those that were given in float16.
    """

    def __init__(
        self,
        model: ir.Model,
        seen: Mapping[str, Summary],
        reached: Collection[str | None],
        halves: Collection[str | None],
    ) -> None:
        self._model, self._seen, self.flows = model, seen, flows.Flows(model)
        self._unseen_halves = {name for name in halves if name not in reached}
        self.nodes: list[ir.Node] = []
        self.reasons: dict[ir.Node, str] = {}
        self._values: dict[ir.Value, str] = {}
        self._squares: set[ir.Value] = set()
        self._kept_squares: set[ir.Value] = set()
        for node in (each for each in _in_order(model.graph) if each.name in reached):
            if is_control_flow(node):
                self._hand_across(node)
            elif FLOAT in dtypes_of(node):
                self.nodes.append(node)
                self._judge(node)
        self.work = {node: work(node, seen) for node in self.nodes}
        self._weights = {node: sum(map(self._size, _operands(node))) for node in self.nodes}
        self._keep_counts()
        self._keep_sizes()
        for node in model.graph.all_nodes():
            for value, result in flows.carried(node):
                self.keep_state(value, result)

    def narrow_nodes(self) -> list[ir.Node]:
        kept = self.settled()
        return [node for node in self.nodes if node not in kept]

    def share(self, nodes: Iterable[ir.Node]) -> float:
        """Of the matrix work."""
        return sum(map(self.work.__getitem__, nodes)) / (sum(self.work.values()) or 1)

    def burden(self, nodes: Iterable[ir.Node]) -> float:
        """Their share of the matrix work or of the weights, whichever is larger."""
        nodes = list(nodes)
        weights = sum(map(self._weights.__getitem__, nodes)) / (sum(self._weights.values()) or 1)
        return max(self.share(nodes), weights)

    def _size(self, value: ir.Value) -> int:
        seen = self._seen.get(str(value.name))
        return math.prod(seen.shape) if seen and _is_constant(value) else 0

    def names(self, narrow: Iterable[ir.Node]) -> set[str | None]:
        """Of all that is float16 when these nodes are."""
        return {*(node.name for node in narrow), *self._unseen_halves}

    def fits(self, value: ir.Value) -> bool:
        return value not in self._values and not self._reason_of(value)

    def keep_state(self, value: ir.Value, result: ir.Value) -> None:
        """What adds to a state directly. A product mixes its errors, so that they fade."""
        nodes = self.flows.between(value, result, lambda n: n.op_type not in PRODUCTS - RECURRENT)
        self.keep(nodes if any(n.op_type not in MOVING for n in nodes) else (), STATE)

    def _hand_across(self, node: ir.Node) -> None:
        for source, target in flows.crossings(node):
            if (reason := self._values.get(source)) in (MASK, EPSILON):
                self.keep_value(target, reason)

    def keep(self, nodes: Iterable[ir.Node | None], reason: str) -> None:
        for node in nodes:
            if node is not None:
                self.reasons.setdefault(node, reason)

    def keep_value(self, value: ir.Value, reason: str) -> None:
        self._values.setdefault(value, reason)
        readers = (use for use in value.uses() if reason != EPSILON or self._needs_epsilon(*use))
        self.keep([value.producer(), *(node for node, _ in readers)], reason)

    def _needs_epsilon(self, node: ir.Node, position: int) -> bool:
        """A product does if that is all there is to a factor, or if its result must not be 0."""
        operand = node.inputs[position]
        if node.op_type not in PRODUCTS or (position < 2 and operand and self._reason_of(operand)):
            return True
        return self._must_not_be_zero(node)

    def _must_not_be_zero(self, node: ir.Node) -> bool:
        forms = self.flows.after(node.outputs[0], lambda each: each.op_type in MOVING)
        return any(_SINGULAR.get(use.node.op_type) == use.idx for x in forms for use in x.uses())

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

    def _overflows_inside(self, node: ir.Node) -> bool:
        """Whether a GPU's kernel may hold a sum or a variance that float16 can't."""
        x = node.inputs[0] if node.inputs else None
        given, result = (self._seen.get(str(each and each.name)) for each in (x, node.outputs[0]))
        if x is None or given is None or result is None:
            return False
        if node.op_type == "InstanceNormalization":
            is_single = x.shape is not None and x.shape[0] == 1
            deviation = max(given.high - given.low, 0) / 2
            return not is_single and (deviation * HEADROOM) ** 2 > _LARGEST
        if node.op_type == "ReduceMean" and inner_overflows.sums_in_its_dtype(node):
            term = result.largest
        elif node.op_type in ("ReduceLogSum", "ReduceLogSumExp"):
            term = given.largest if node.op_type == "ReduceLogSum" else 1
        else:
            return False
        # An axis whose length is not fixed may be far longer on another input.
        total = max(term, 1) * (visibility.summed_count(node) or math.inf)
        # The runtime computes a norm that it fuses in float32, and casts would keep it from that.
        is_fused = node.op_type == "ReduceMean" and norms.is_mean_fused(node)
        return total * (1 if is_fused else HEADROOM) > _LARGEST

    def _judge(self, node: ir.Node) -> None:
        inputs, outputs = takes(node, HALF, self._model.opset_imports)
        floats = [i for i, value in enumerate(node.inputs) if float_dtype(value)]
        numbers = (
            each.value
            for each in node.attributes.values()
            # The fused attentions apply their mask in float32.
            if each.type == ir.AttributeType.FLOAT and each.name != "mask_filter_value"
        )
        first = floats[:1] and floats[0] not in inputs
        if (
            node.domain not in ("", "com.microsoft")
            or any(subgraphs(node))
            or signature(node, self._model.opset_imports) is None
            or first
            or not (inputs or outputs)
            or dtypes_of(node) != {FLOAT}
        ):
            self.keep([node], NO_FORM)
        elif any(abs(each) > _LARGEST for each in numbers) and node.op_type != "Clip":
            self.keep([node], MASK)

        if self._overflows_inside(node):
            self.keep([node], INSIDE)

        is_sum = node.op_type in (
            "ReduceSum",
            "ReduceMean",
            "Add",
        ) and not self._squares.isdisjoint(node.inputs)
        self._squares.update(node.outputs if _is_square(node) or is_sum else ())
        for value in filter(float_dtype, (*_operands(node), *node.outputs)):
            if reason := self._reason_of(value):
                self.keep_value(value, reason)

        # On other inputs, such as a padded row, the constant itself may come out of these.
        carried = {self._values.get(value) for value in _operands(node)}
        if MASK in carried and node.op_type in _CARRYING | {"Mul"}:
            self._keep_outputs(node, MASK)
        elif EPSILON in carried and node.op_type in _CARRYING | {"Sqrt", "Reciprocal", "Pow"}:
            self._keep_outputs(node, EPSILON)
            # What an epsilon is added to matters when it is as small.
            for value in _operands(node):
                self._keep_squares_behind(value, EPSILON)
        elif EPSILON in carried and node.op_type in PRODUCTS and self._must_not_be_zero(node):
            self._keep_outputs(node, EPSILON)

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
        pending = [value]
        while pending:
            source = (value := pending.pop()).producer()
            if source is not None and value in self._squares and value not in self._kept_squares:
                self._kept_squares.add(value)
                self.keep([source], reason)
                pending += _operands(source)

    def _keep_counts(self) -> None:
        """float16 holds whole numbers only up to 2,048, and a longer input may well exceed that."""
        is_count: dict[ir.Value, bool] = {}
        for node in self.nodes:
            operands = list(filter(float_dtype, _operands(node)))
            counts = not is_table(node) and all(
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
            operands = [
                each for each in _operands(node) if float_dtype(each) and is_count.get(each)
            ]
            if not needed.isdisjoint(node.outputs) or to_integer or node.op_type in _COUNTING:
                needed.update(operands)
                is_own = node.op_type != "Resize" and (
                    operands or not needed.isdisjoint(node.outputs)
                )
                self.keep([node] if is_own else [], COUNT)

    def _keep_sizes(self) -> None:
        """A length may well exceed 65,504, as may what follows from it, but for its root."""
        sizes, floats = set[ir.Value](), set(self.nodes)
        for node in _in_order(self._model.graph):
            operands = _operands(node)[: 1 if node.op_type in _TAKING_SHAPES else None]
            if node.op_type in ("Shape", "Size"):
                is_static = operands[0].shape is not None and operands[0].shape.is_static()
                sizes.update(() if is_static else node.outputs)
            elif node.op_type not in _FILLING and not sizes.isdisjoint(operands):
                self.keep(floats & {node}, COUNT)
                is_own = all(each in sizes or _is_constant(each) for each in operands)
                if is_own and node.op_type not in _SHRINKING:
                    sizes.update(x for x in node.outputs if x.dtype != ir.DataType.BOOL)

    def settled(self) -> dict[ir.Node, str]:
        """With the nodes for which float16 would mean only a cast before and a cast after."""
        idle = {node for node in self.nodes if node.op_type in MOVING and node not in self.reasons}
        narrow = [node for node in self.nodes if node not in idle and node not in self.reasons]
        # A table of weights is worth halving even if its rows are cast back.
        tables = list(filter(is_table, idle))
        pending, idle = [*narrow, *tables], idle.difference(tables)
        while pending:
            node = pending.pop()
            near = [value.producer() for value in _operands(node) if float_dtype(value)]
            near += [
                use.node for value in node.outputs if float_dtype(value) for use in value.uses()
            ]
            for each in (each for each in near if each in idle and each is not None):
                idle.remove(each)
                pending.append(each)
        return self.reasons | dict.fromkeys((node for node in self.nodes if node in idle), BETWEEN)
