"""Find attention that a model has written with two products and a Softmax."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.attention.masks import MODEST_BIAS
from onnxscript_nanfix.formulas.attention.problem import (
    FIRST_OPSET,
    PLACEHOLDER,
    Bounds,
    Options,
    Problem,
)
from onnxscript_nanfix.graphs.building import Builder
from onnxscript_nanfix.graphs.intervals import Range
from onnxscript_nanfix.graphs.typing import FLOATS, are_equal
from onnxscript_nanfix.passes.attention import bounds, masks
from onnxscript_nanfix.passes.attention.nodes import operands, put_before
from onnxscript_nanfix.passes.operands import made_by, small_constant
from onnxscript_nanfix.passes.ranges import Ranges, triangles

_BOOL = ir.DataType.BOOL


@dataclasses.dataclass(frozen=True)
class _Scores:
    """`product * scale + sum(biases)`, and then `fill` wherever `condition` is `hides`."""

    product: ir.Node
    scale: float = 1.0
    biases: tuple[ir.Value, ...] = ()
    condition: ir.Value | None = None
    hides: bool = False
    fill: ir.Value | None = None


@dataclasses.dataclass(frozen=True)
class _Mask:
    value: ir.Value | None = None
    dead_rows: str = "nan"


def _is_private(value: ir.Value | None) -> bool:
    return value is not None and len(value.uses()) == 1 and not value.is_graph_output()


def _uncast(value: Any) -> ir.Value:
    """From before the casts that take a Softmax to float32 and back."""
    while _is_private(value) and (cast := made_by(value, "Cast")):
        if (source := cast.inputs[0]) is None or source.dtype not in FLOATS:
            break
        value = source
    return value


def _unscaled(value: Any) -> tuple[ir.Value, float]:
    """The value before a product or a quotient with a positive number, and the factor."""
    node: Any = made_by(value, "Mul", "Div")
    for position in () if node is None else (1, 0) if node.op_type == "Mul" else (1,):
        number, other = small_constant(node.inputs[position]), node.inputs[1 - position]
        has_same_rank = len(other.shape or ()) == len(value.shape or [0])
        if number and 0 < number[0] < math.inf and has_same_rank:
            return other, number[0] if node.op_type == "Mul" else 1 / number[0]
    return value, 1.0


def _scores(value: Any) -> _Scores | None:
    value = _uncast(value)
    node: Any = made_by(value, "MatMul", "Mul", "Div", "Add", "Where")
    if node is None or not _is_private(value):
        return None
    if node.op_type == "MatMul":
        return _Scores(node)
    if node.op_type in ("Mul", "Div"):
        source, scale = _unscaled(value)
        found = None if source is value else _scores(source)
        is_bare = found and not found.biases and found.condition is None
        return dataclasses.replace(found, scale=found.scale * scale) if found and is_bare else None
    a, b = node.inputs[-2:]
    for own, other in ((a, b), (b, a)):
        if (found := _scores(own)) is None or found.condition is not None:
            continue
        if node.op_type == "Add":
            return dataclasses.replace(found, biases=(*found.biases, other))
        return dataclasses.replace(found, condition=node.inputs[0], hides=own is b, fill=other)
    return None


def _keys(node: ir.Node, transposed: Any) -> ir.Value:
    order = list(range(len(transposed.shape)))
    order[-2:] = order[:-3:-1]
    dims = [transposed.shape[axis] for axis in order]
    if (swap := made_by(transposed, "Transpose")) and (perm := swap.attributes.get_ints("perm")):
        transposed, order = swap.inputs[0], [perm[axis] for axis in order]
    if order == sorted(order):
        return transposed
    return put_before(node, "Transpose", transposed, dims, perm=order)


def _with_heads(node: ir.Node, x: Any) -> ir.Value:
    """One head for an operand or a mask that has three axes."""
    if x.shape is None or len(x.shape) != 3:
        return x
    return put_before(node, "Unsqueeze", x, [x.shape[0], 1, *x.shape[1:]], [1])


def _shape_with(shape: ir.Shape | None, other: ir.Shape | None) -> ir.Shape | None:
    """Of a broadcast."""
    if shape is None or other is None:
        return None
    rank = max(len(shape), len(other))
    a, b = ([*[1] * (rank - len(each)), *each] for each in (shape, other))
    return ir.Shape([y if x == 1 else x for x, y in zip(a, b, strict=True)])


def _combined(node: ir.Node, op_type: str, dtype: Any, *inputs: Any) -> ir.Value:
    """An elementwise node before another. Python numbers become constants."""
    build = Builder()
    given = [build.constant(x, dtype) if isinstance(x, float) else x for x in inputs]
    result = build.op(op_type, dtype, *given)
    result.shape = ir.Shape([])
    for each in (each for each in inputs if not isinstance(each, float)):
        result.shape = _shape_with(result.shape, each.shape)
    node.prepend(build.nodes)
    return result


def _selected(bias: ir.Value, ranges: Ranges) -> tuple[ir.Value, bool, ir.Value] | None:
    """The condition, when it hides, and the fill of a bias that is either 0 or that."""
    while expand := made_by(bias, "Expand", "Identity"):
        bias = expand.inputs[0]  # type: ignore[assignment]
    choice: Any = made_by(bias, "Where")
    for position in (1, 2) if choice else ():
        if ranges[choice.inputs[position]].number == 0:
            return choice.inputs[0], position == 2, choice.inputs[3 - position]
    return None


def _dead_rows(fill: Range, known: float, dtype: ir.DataType, *, is_added: bool) -> str | None:
    """What a row gives that has the fill throughout, unless its rounding decides that."""
    if fill == Range(minus_inf=True):
        return "nan"
    swallows = fill.number is not None and known < fill.size * float(dtype.eps) / 8
    return "mean" if fill.number is not None and (swallows or not is_added) else None


def _mask(node: ir.Node, scores: _Scores, known: Bounds, ranges: Ranges) -> _Mask | None:
    """A mask that gives the same result, in a kernel that adds it in float32."""
    (q, k), dtype, biases = node.inputs[:2], node.outputs[0].dtype, list(scores.biases)
    assert q is not None and k is not None and dtype is not None
    if any(each.dtype != dtype or each.shape is None for each in biases):
        return None
    hiding = None
    if scores.condition is not None and scores.fill is not None:
        # It takes a key's NaN out of the row, which only the values can bring back.
        hiding = scores.condition, scores.hides, scores.fill
        if known.may_hide_nan or not ranges[scores.fill].at_most(0):
            return None
    elif len(biases) == 1 and (
        dtype == ir.DataType.FLOAT or masks.is_causal(biases[0], q, k, known.scores, ranges)
    ):
        return _Mask(biases[0])
    elif biases and (hiding := _selected(biases[-1], ranges)):
        biases.pop()

    largest = sum(ranges[each].size for each in biases)
    if largest > MODEST_BIAS or not all(ranges[each].is_finite for each in biases):
        return None
    total = biases[0] if biases else None
    for each in biases[1:]:
        total = _combined(node, "Add", dtype, total, each)
    if hiding is None:
        return _Mask(total)
    condition, hides, fill = hiding
    largest += known.scores
    is_added = scores.condition is None
    dead_rows = _dead_rows(ranges[fill], largest, dtype, is_added=is_added)
    if dead_rows is None or not masks.leaves_no_weight(ranges[fill], largest):
        return None
    keep = _combined(node, "Not", _BOOL, condition) if hides else condition
    mask = keep if total is None else _combined(node, "Where", dtype, keep, total, -math.inf)
    return _Mask(mask, dead_rows=dead_rows)


def _placeholder(product: ir.Node, scores: _Scores) -> tuple[ir.Node, float] | None:
    """With no mask yet. Also how many times larger than the scores a step to them can be."""
    (q, q_scale), (keys, k_scale) = map(_unscaled, scores.product.inputs)
    v, y = product.inputs[1], product.outputs[0]
    given: list[Any] = [q, keys, v, y]
    if any(x.shape is None or len(x.shape) not in (3, 4) or x.dtype != y.dtype for x in given):
        return None
    outer = [list(x.shape[:-2]) for x in given]
    if any(len(dims) != len(outer[0]) or not all(map(are_equal, dims, outer[0])) for dims in outer):
        return None
    if not triangles.spans(given[3].shape[-2], given[0].shape[-2]):
        return None
    if not are_equal(given[1].shape[-1], given[2].shape[-2]):
        return None
    k, key_scale = _unscaled(_keys(product, keys))
    scale = q_scale * k_scale * key_scale * scores.scale
    inputs = [_with_heads(product, each) for each in (q, k, v)]
    node = ir.node(PLACEHOLDER[1], inputs, {"scale": scale}, domain=PLACEHOLDER[0])
    node.outputs[0].type = y.type
    node.outputs[0].shape = ir.Shape([*inputs[0].shape[:-1], given[3].shape[-1]])  # type: ignore[index]
    node.metadata_props.update(product.metadata_props)
    product.prepend(node)
    return node, max(1.0, 1 / scores.scale, q_scale, k_scale * key_scale)


def _rewrite(product: ir.Node, ranges: Ranges, opset: int) -> bool:
    weights = _uncast(product.inputs[0])
    softmax = made_by(weights, "Softmax") if _is_private(weights) else None
    last = (-1, len(weights.shape or ()) - 1)
    if softmax is None or softmax.attributes.get_int("axis", -1) not in last:
        return False
    scores, y, graph = _scores(softmax.inputs[0]), product.outputs[0], product.graph
    if scores is None or (found := _placeholder(product, scores)) is None:
        return False
    assert graph is not None and y.dtype is not None and y.shape is not None
    node, factor = found
    known, mask = bounds.of(node, ranges, is_tight=True), None
    # Eager holds each step in the operands' dtype, and the node has no such overflow.
    if dataclasses.replace(known, scores=known.scores * factor).has_finite_scores(y.dtype):
        mask = _mask(node, scores, known, ranges)
    if mask is not None:
        given = (
            mask.value if mask.value is None or len(y.shape) == 4 else _with_heads(node, mask.value)
        )
        q, k, v, _ = operands(node)
        options = Options(node.attributes["scale"].as_float())
        problem = Problem(q, k, v, given, options, known)  # type: ignore[arg-type]
        if problem.takes_a_node(opset, is_for_cuda=True):
            node.resize_inputs(4)
            node.replace_input_with(3, given)
            node.attributes.add(ir.AttrString("dead_rows", mask.dead_rows))
            result = node.outputs[0]
            if len(y.shape) == 3:
                result = put_before(product, "Squeeze", result, y.shape, [1])
            ranges.carry_over(y, result)
            ir.convenience.replace_nodes_and_values(graph, product, [product], [], [y], [result])
            return True
    graph.remove(node, safe=True)
    return False


class FindAttentionPass(ir.passes.InPlacePass):
    """Puts a placeholder for `softmax(q @ k.T * scale + mask) @ v`, where that is the same.

    1. The ranges show that no score overflows, and nothing else reads the scores or the weights.
    2. A mask is added or filled in. A row that it hides stays NaN if the fill is -inf, and the mean
       of the values if the fill replaces or swallows the scores.
    """

    def __init__(self, ranges: Callable[[ir.Graph], Ranges]) -> None:
        self._ranges_of = ranges

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        ranges, opset = self._ranges_of(model.graph), model.opset_imports.get("", 0)
        nodes = list(model.graph.all_nodes()) if opset >= FIRST_OPSET else []
        products = [node for node in nodes if (node.domain, node.op_type) == ("", "MatMul")]
        changed = [_rewrite(node, ranges, opset) for node in products]
        return ir.passes.PassResult(model, any(changed))
