"""Leave to an Attention node the copies with which a model arranges its heads."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.attention.problem import FIRST_OPSET
from onnxscript_nanfix.graphs.typing import are_equal
from onnxscript_nanfix.passes.attention.nodes import (
    attentions,
    is_placeholder,
    operands,
    put_before,
)
from onnxscript_nanfix.passes.operands import made_by, only_reader, small_constant
from onnxscript_nanfix.targets import Target

_SWAP = (0, 2, 1, 3)


def _dims(value: ir.Value | None, rank: int) -> list[Any] | None:
    shape = None if value is None else value.shape
    return list(shape) if shape is not None and len(shape) == rank else None


def _are_alike(a: list[Any] | None, b: list[Any] | None) -> bool:
    return a is not None and b is not None and all(map(are_equal, a, b))


def _before_repeating(x: ir.Value) -> Any:
    """The tensor of which x has each head several times in a row."""
    if (single := made_by(x, "Expand")) and (many := _dims(x, 4)):
        has_one = _are_alike(_dims(single.inputs[0], 4), [many[0], 1, *many[2:]])
        return single.inputs[0] if has_one else None
    merge = made_by(x, "Reshape")
    copies = merge and made_by(merge.inputs[0], "Expand", "Tile")
    spread = copies and made_by(copies.inputs[0], "Unsqueeze", "Reshape")
    if not (copies and spread):
        return None
    source = spread.inputs[0]
    few, many = _dims(source, 4), _dims(x, 4)
    if few is None or many is None or not (isinstance(few[1], int) and isinstance(many[1], int)):
        return None
    if not few[1] or many[1] % few[1] or not _are_alike(many, [few[0], many[1], *few[2:]]):
        return None
    steps = ((spread, 1), (copies, many[1] // few[1]))
    fits = (_are_alike(_dims(step.outputs[0], 5), [*few[:2], n, *few[2:]]) for step, n in steps)
    return source if all(fits) else None


def share(node: ir.Node) -> bool:
    """Gives whether it has found keys and values with fewer heads."""
    q, k, v, _ = operands(node)
    k, v, dims = _before_repeating(k), _before_repeating(v), _dims(q, 4)
    if k is None or v is None or dims is None or k.shape[1] != v.shape[1]:
        return False
    if not isinstance(dims[1], int) or dims[1] % k.shape[1]:
        return False
    node.replace_input_with(1, k)
    node.replace_input_with(2, v)
    node.attributes.pop("kv_num_heads", None)
    if is_placeholder(node):
        node.attributes.add(ir.AttrInt64("is_grouped", 1))
    return True


class ShareHeadsPass(ir.passes.InPlacePass):
    """Gives a node the keys and values from before they are repeated for a group of queries.

    Args:
        spares_float32: CUDA's fused float32 kernel takes no groups.
    """

    def __init__(self, *, spares_float32: bool = False) -> None:
        self._spared = ir.DataType.FLOAT if spares_float32 else ir.DataType.UNDEFINED

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = attentions(model) if model.opset_imports.get("", 0) >= FIRST_OPSET else []
        changed = [share(node) for node in nodes if operands(node)[0].dtype != self._spared]
        return ir.passes.PassResult(model, any(changed))


def _perm(node: ir.Node | None) -> tuple[int, ...]:
    return tuple(node.attributes.get_ints("perm", ())) if node else ()


def _one_of_several(x: ir.Value) -> tuple[ir.Value, int] | None:
    """The tensor along whose first axis x is picked, as from q, k and v of one projection."""
    if (pick := made_by(x, "Gather")) and not pick.attributes.get_int("axis", 0):
        index = small_constant(pick.inputs[1])
        return (pick.inputs[0], int(index[0])) if index and _dims(pick.inputs[0], 5) else None  # type: ignore[return-value]
    squeeze = made_by(x, "Squeeze")
    piece = squeeze.inputs[0] if squeeze else None
    if piece is None or not _are_alike(_dims(piece, 5), [1, *x.shape]):  # type: ignore[misc]
        return None
    split = made_by(piece, "Split", "Slice")
    if split is None or not _are_alike((_dims(split.inputs[0], 5) or [0, -1])[1:], list(x.shape)):  # type: ignore[arg-type]
        return None
    whole: Any = split.inputs[0]
    if split.op_type == "Split":
        return (whole, piece.index()) if whole.shape[0] == len(split.outputs) else None  # type: ignore[return-value]
    start, axes = small_constant(split.inputs[1]), small_constant((*split.inputs, None)[3])
    return (whole, int(start[0])) if start and axes == [0] else None


def _before_transposing(x: ir.Value) -> tuple[ir.Value, int | None] | None:
    """A tensor of [batch, length, heads, width], or of several of them with the index of one."""
    dims = _dims(x, 4)
    if dims is None or not (isinstance(dims[1], int) and isinstance(dims[3], int)):
        return None
    whole, index = _one_of_several(x) or (x, None)
    swap: Any = made_by(whole, "Transpose")
    return (swap.inputs[0], index) if _perm(swap) in (_SWAP, (2, 0, 3, 1, 4)) else None


def _packed(node: ir.Node, x: Any, view: ir.Value, index: int | None) -> ir.Value:
    batch, heads, length, width = x.shape
    dims = [batch, length, heads * width]
    if index is not None:
        view = put_before(node, "Gather", view, [batch, length, heads, width], index, axis=2)
    split = made_by(view, "Reshape")
    if split and _are_alike(_dims(split.inputs[0], 3), dims):
        return split.inputs[0]  # type: ignore[return-value]
    return put_before(node, "Reshape", view, dims, [0, 0, heads * width])


def _pack(node: ir.Node) -> bool:
    q, k, v, _ = operands(node)
    views, y = [_before_transposing(x) for x in (q, k, v)], node.outputs[0]
    swap = only_reader(y, "Transpose")
    if swap is None or _perm(swap) != _SWAP or None in views:
        return False
    for position, (x, view) in enumerate(zip((q, k, v), views, strict=True)):
        node.replace_input_with(position, _packed(node, x, *view))  # type: ignore[misc]
    (batch, heads, length, _), width = q.shape, v.shape[3]
    node.attributes.add(ir.AttrInt64("q_num_heads", heads))
    node.attributes.add(ir.AttrInt64("kv_num_heads", k.shape[1]))
    y.shape = ir.Shape([batch, length, heads * width])

    merge = only_reader(swap.outputs[0], "Reshape")
    if merge and _are_alike(_dims(merge.outputs[0], 3), list(y.shape)):
        last, result = merge, put_before(merge, "Identity", y, y.shape)
    else:
        dims = [batch, length, heads, width]
        last, result = swap, put_before(swap, "Reshape", y, dims, [0, 0, heads, width])
    assert last.graph is not None
    old = [swap] if last is swap else [swap, last]
    ir.convenience.replace_nodes_and_values(last.graph, last, old, [], last.outputs, [result])
    return True


def _has_half_groups(node: ir.Node) -> bool:
    q, k = (_dims(x, 4) or [0, 0] for x in node.inputs[:2])
    return node.outputs[0].dtype == ir.DataType.FLOAT16 and not are_equal(q[1], k[1])


class PackHeadsPass(ir.passes.InPlacePass):
    """Gives a node q, k and v with three axes, where the model only transposes around it.

    Args:
        spares_half_groups: The float16 CPU kernel of ONNX Runtime 1.23 misreads packed heads that
            are shared.
    """

    def __init__(self, *, spares_half_groups: bool = False) -> None:
        self._spares_half_groups = spares_half_groups

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = attentions(model) if model.opset_imports.get("", 0) >= FIRST_OPSET else []
        if self._spares_half_groups:
            nodes = [node for node in nodes if not _has_half_groups(node)]
        changed = [_pack(node) for node in nodes]
        return ir.passes.PassResult(model, any(changed))


def passes_for(target: Target) -> list[ir.passes.PassBase]:
    both: list[ir.passes.PassBase] = [
        ShareHeadsPass(spares_float32=target.is_cuda),
        PackHeadsPass(spares_half_groups=not target.is_cuda),
    ]
    return both if target.takes_any_heads else []
