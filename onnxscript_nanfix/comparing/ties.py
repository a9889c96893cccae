"""Decisions that may go either way, since the reference's own scores are tied.

Where rounding gave the other side other scores, the reference goes on with that side's decision.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import parts
from onnxscript_nanfix.comparing.comparer import POINTWISE_ROUNDING, Tolerance, is_float
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.graphs.typing import float_dtype

_RANKING = {"ArgMax": 0, "ArgMin": 0, "TopK": -1}
_COMPARING = {"Greater", "Less", "GreaterOrEqual", "LessOrEqual"}
# Where each steps from one result to the next, modulo 1.
_ROUNDING = {"Floor": 0, "Ceil": 0, "Cast": 0, "Round": 0.5}
_EPSILON = POINTWISE_ROUNDING * float(np.finfo(np.float32).eps)
# Narrower numbers may decide this share of the near ties otherwise.
_RARE = 0.05


def chosen_scores(scores: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray | None:
    """None unless the indices are in range, and each is there once."""
    scores = np.atleast_1d(scores)
    indices = indices if indices.ndim == scores.ndim else np.expand_dims(indices, axis)
    is_in_range = ((indices >= 0) & (indices < scores.shape[axis])).all()
    if not (is_in_range and np.diff(np.sort(indices, axis), axis=axis).all()):
        return None
    return np.take_along_axis(scores, indices, axis)


def _decides(node: ir.Node) -> bool:
    is_known = node.op_type in {*_RANKING, *_COMPARING, *_ROUNDING} and not node.domain
    is_mere_cast = node.op_type == "Cast" and float_dtype(node.outputs[0])
    return bool(is_known and not is_mere_cast and float_dtype(node.inputs[0]))


def decisions(model: ir.Model) -> list[str]:
    return [str(node.outputs[-1].name) for node in model.graph if _decides(node)]


def _gaps(
    node: ir.Node, operands: list[np.ndarray], actual: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float] | None:
    """Of each decision: how far it is from a tie, and its scores' size. Then their spread."""
    x = operands[0]
    if node.op_type in _RANKING:
        axis = node.attributes.get_int("axis", _RANKING[node.op_type])
        ours, theirs = (chosen_scores(x, each, axis) for each in (actual, expected))
        if ours is None or theirs is None:
            return None
        spread = np.nanmean(np.std(np.where(np.isfinite(x), x, np.nan), axis))
        return np.abs(ours - theirs), np.abs(theirs), float(np.nan_to_num(spread))
    if node.op_type in _COMPARING:
        gaps = np.abs(x - operands[1])
        return gaps, np.abs(x), float(np.median(gaps))
    steps = x - _ROUNDING[node.op_type]
    is_next = np.abs(actual.astype(np.float64) - expected) <= 1
    gaps = np.where(is_next, np.abs(steps - np.round(steps)), np.inf)
    return gaps, np.abs(x), min(float(np.median(np.abs(x))), 1)


@dataclasses.dataclass(frozen=True)
class _Tie:
    decision: np.ndarray
    # How many were decided otherwise, and are ties only for the other side's narrower numbers.
    near: int


def _are_rounded_apart(node: ir.Node, operands: list[Any], others: list[Any]) -> Any:
    """Of each decision, whether the two sides had other operands for it."""
    if any(np.shape(a) != np.shape(b) for a, b in zip(operands, others, strict=True)):
        return False
    differs = [(a != b) & ((a == a) | (b == b)) for a, b in zip(operands, others, strict=True)]
    if node.op_type not in _RANKING:
        return functools.reduce(np.logical_or, differs)
    axis = node.attributes.get_int("axis", _RANKING[node.op_type])
    return np.atleast_1d(differs[0]).any(axis, keepdims=True)


@np.errstate(all="ignore")
def _tie(
    node: ir.Node,
    operands: Sequence[list[Any]],
    actual: np.ndarray,
    expected: np.ndarray,
    drift: float,
) -> _Tie | None:
    """`operands` has the reference's, and then the other side's."""
    if actual.shape != expected.shape or not (flipped := np.asarray(actual != expected)).any():
        return None
    wide, others = ([x.astype(np.float64) if is_float(x) else x for x in each] for each in operands)
    if (found := _gaps(node, wide, actual, expected)) is None:
        return None
    if (
        flipped.reshape(found[0].shape) & ~np.asarray(_are_rounded_apart(node, wide, others))
    ).any():
        return None
    gaps, sizes, spread = found
    near = flipped.reshape(gaps.shape) & ~(gaps <= _EPSILON * sizes)
    if not (gaps[near] <= drift * spread).all():
        return None
    # Among the many scores that TopK orders, near ties are not rare.
    is_ordering = node.op_type == "TopK" and actual.shape[node.attributes.get_int("axis", -1)] > 1
    return _Tie(actual, 0 if is_ordering else int(near.sum()))


def _deciding(candidate: Side, reference: Side, pairs: Mapping[str, str]) -> dict[str, ir.Node]:
    """By the reference's name for its result, each node that both sides decide at."""
    paired, nodes = set(pairs.values()), {}
    # A guard may have replaced the node in either model.
    for node in filter(_decides, (*candidate.model.graph, *reference.model.graph)):
        computed = [v for v in node.inputs if v and not ir.convenience.get_const_tensor(v)]
        is_shared = node.graph is reference.model.graph or all(
            pairs.get(str(value.name)) == value.name for value in (*computed, node.outputs[-1])
        )
        if is_shared and node.outputs[-1].name in paired:
            nodes[str(node.outputs[-1].name)] = node
    return nodes


def _operands(
    node: ir.Node, candidate: Side, name: str, ours: Mapping[str, str]
) -> list[ir.Value | None]:
    """What stands for a node's operands in the candidate, where its result has this name."""
    own = candidate.by_name[name].producer()
    if own is not None and own.op_type == node.op_type:
        return list(own.inputs)
    return [
        x
        if not x or ir.convenience.get_const_tensor(x)
        else candidate.by_name.get(ours.get(str(x.name), ""))
        for x in node.inputs
    ]


def _computed(values: Iterable[ir.Value | None]) -> set[str]:
    return {str(x.name) for x in values if x and ir.convenience.get_const_tensor(x) is None}


def _array(value: Any, seen: Mapping[str, Any]) -> np.ndarray:
    tensor = ir.convenience.get_const_tensor(value)
    return seen[value.name] if tensor is None else tensor.numpy()


def _ties(
    reference: Side,
    nodes: dict[str, ir.Node],
    decided: dict[str, Any],
    others: dict[str, list[np.ndarray]],
    tolerance: Tolerance,
) -> dict[str, _Tie]:
    """`decided` has the other side's result of each node, and `others` its operands."""
    read = {str(v.name) for node in nodes.values() for v in node.inputs if v}
    try:
        seen = reference.values({*nodes, *(read & reference.by_name.keys())}, decided)
    except Exception:
        return {}  # Those decisions don't fit this graph, and so are no ties.
    ties = {}
    for name in others:
        operands = [_array(each, seen) for each in nodes[name].inputs]
        drift = tolerance.bounds(operands[0]).drift if tolerance.is_default else 0
        if tie := _tie(nodes[name], (operands, others[name]), decided[name], seen[name], drift):
            ties[name] = tie
    return ties


def settled(
    sides: Sequence[tuple[Side, Side]], pairs: Mapping[str, str], tolerance: Tolerance, inputs: int
) -> list[Side]:
    """The reference of each pair of sides, with the other's decisions where it has a tie.

    Args:
        sides: The candidate and the reference, for those inputs on which they differ.
        pairs: The reference's name for values of the candidate.
        inputs: How many there are in all.
    """
    if not (nodes := _deciding(*sides[0], pairs) if sides else {}):
        return [reference for _, reference in sides]
    # All inputs in one run, since loading takes longest.
    ours = {theirs: name for name, theirs in pairs.items()}
    first, feeds = sides[0][0], [candidate.feeds for candidate, _ in sides]
    operands = {name: _operands(node, first, ours[name], ours) for name, node in nodes.items()}
    operands = {name: values for name, values in operands.items() if all(values)}
    wanted = {ours[name] for name in nodes}.union(*map(_computed, operands.values()))
    found: list[dict[str, Any]] = [{} for _ in sides]
    for n, name, array in parts.watch(first.model, feeds, first.runtime, wanted, in_one_piece=True):
        found[n][name] = array
    ties = []
    for (_, reference), seen in zip(sides, found, strict=True):
        decided = {name: seen[ours[name]] for name in nodes}
        others = {name: [_array(x, seen) for x in values] for name, values in operands.items()}
        ties.append(_ties(reference, nodes, decided, others, tolerance))
    shares: dict[str, float] = collections.defaultdict(float)
    for name, tie in (item for each in ties for item in each.items()):
        shares[name] += tie.near / tie.decision.size / inputs
    return [
        dataclasses.replace(reference, pinned=pinned) if pinned else reference
        for (_, reference), own in zip(sides, ties, strict=True)
        for pinned in [{n: tie.decision for n, tie in own.items() if shares[n] <= _RARE}]
    ]
