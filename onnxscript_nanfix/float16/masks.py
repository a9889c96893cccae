"""Let float16 scores take a mask whose constant is beyond float16.

Added in float32, such a constant swallows a score, so a row that is all hidden has equal weights.
No constant of float16 swallows every score. A minimum with one does the same to any.
"""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.comparing.summaries import Summary
from onnxscript_nanfix.float16.planning import FLOAT, HEADROOM
from onnxscript_nanfix.graphs.building import Builder
from onnxscript_nanfix.passes.operands import made_by, only_reader, small_constant

# A hidden score. It is as far from the limit of float16 as any other value must be.
_CAP = -16000.0
# From here down, float32 has no digit left for a score above the cap.
_SWALLOWING = _CAP * 2**25
# Min broadcasts from this opset on, and Where exists.
_OLDEST_OPSET = 9
_REARRANGING = ("Cast", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def _source(value: ir.Value | None) -> ir.Value | None:
    while (node := made_by(value, *_REARRANGING)) and getattr(node.inputs[0], "dtype", 0) == FLOAT:
        value = node.inputs[0]
    return value


def _number(value: ir.Value | None) -> float | None:
    return (small_constant(_source(value)) or [None])[0]  # type: ignore[list-item]


def _is_fill(value: ir.Value | None) -> bool:
    return -math.inf < (_number(value) or 0) < _SWALLOWING


def _is_whole(value: ir.Value | None) -> bool:
    """Whether it comes from integers or booleans, as in `1 - mask`."""
    value = _source(value)
    if node := made_by(value, "Sub"):
        return _number(node.inputs[0]) == 1 and _is_whole(node.inputs[1])
    return made_by(value, "Cast") is not None


def _is_mask(value: ir.Value | None) -> bool:
    """Whether it is 0 or one swallowing constant."""
    if choice := made_by(_source(value), "Where"):
        condition, a, b = choice.inputs
        # transformers fills in wherever `1 - mask` is not 0.
        test = made_by(condition, "Cast")
        is_zero = _number(b) == 0 or (test is not None and _source(test.inputs[0]) is _source(b))
        return (_is_fill(a) and is_zero) or (_is_fill(b) and _number(a) == 0)
    if product := made_by(_source(value), "Mul"):
        a, b = product.inputs
        return (_is_fill(a) and _is_whole(b)) or (_is_fill(b) and _is_whole(a))
    return False


def _caps(mask: Any) -> ir.Value:
    build = Builder()
    is_hidden = build.op("Less", ir.DataType.BOOL, mask, build.constant(_CAP, FLOAT))
    caps = build.op(
        "Where", FLOAT, is_hidden, *(build.constant(x, FLOAT) for x in (_CAP, math.inf))
    )
    for number, node in enumerate(build.nodes):
        node.name = node.outputs[0].name = f"{mask.name}__cap{number}"
    caps.shape = mask.shape
    mask.producer().append(build.nodes)
    return caps


def cap_scores(model: ir.Model, seen: dict[str, Summary]) -> None:
    """Turn `Softmax(scores + mask)` into `Softmax(Min(scores, caps))`, and update `seen`."""
    caps: dict[ir.Value, ir.Value] = {}
    is_recent = model.opset_imports.get("", 0) >= _OLDEST_OPSET
    for node in list(model.graph.all_nodes()) if is_recent else ():
        if node.domain or node.op_type != "Add" or not only_reader(node.outputs[0], "Softmax"):
            continue
        for position in (0, 1):
            scores, mask = node.inputs[position], node.inputs[1 - position]
            known = seen.get(str(scores.name)) if scores and scores.dtype == FLOAT else None
            if mask and known and known.largest * HEADROOM < -_CAP / 2 and _is_mask(mask):
                caps[mask] = caps.get(mask) or _caps(mask)
                node.op_type = "Min"
                node.replace_input_with(1 - position, caps[mask])
                seen[str(node.outputs[0].name)] = known
                break
