"""Operators that move, choose or count elements."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator

from onnxscript_nanfix.graphs import weights
from onnxscript_nanfix.graphs.intervals import ZERO, Range
from onnxscript_nanfix.passes.ranges._rule import MOST_ELEMENTS, Call, rule

_MOVING = """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Gather GatherElements
    GatherND Expand Tile DepthToSpace SpaceToDepth Compress ReverseSequence TopK"""

rule(_MOVING, integers=True)(lambda call: call.x)
rule("Split", integers=True, every_output=True)(lambda call: call.x)
rule("Trilu", integers=True)(lambda call: call.x | ZERO)
rule("Dropout")(lambda call: call.x if call.input(2, ZERO) == ZERO else None)


# Registered so that the walk passes through it, though a sequence has no range of its own.
rule("SplitToSequence")(lambda call: None)


@rule("SequenceAt", integers=True)
def _piece(call: Call) -> Range | None:
    source = call.source(0, "SplitToSequence")
    return source.x if source else None


@rule("Concat", integers=True)
def _joined(call: Call) -> Range:
    return functools.reduce(operator.or_, map(call.input, range(len(call.node.inputs))), Range())


@rule("If", integers=True, every_output=True)
def _either_branch(call: Call) -> Range:
    branches = (call.attribute(name) for name in ("then_branch", "else_branch"))
    return functools.reduce(operator.or_, (call.of(each.outputs[call.output]) for each in branches))


@rule("Pad", integers=True)
def _padded(call: Call) -> Range:
    return call.x | call.input(2, Range.of(call.attribute("value", 0.0)))


@rule("ScatterND ScatterElements", integers=True)
def _scattered(call: Call) -> Range | None:
    is_choice = call.attribute("reduction", "none") in ("none", "max", "min")
    return call.x | call.input(2) if is_choice else None


@rule("ConstantOfShape", integers=True)
def _filled(call: Call) -> Range:
    return ZERO if (value := call.attribute("value")) is None else weights.range_of(value)


@rule("Shape", integers=True)
def _shape(call: Call) -> Range:
    lengths = call.lengths(0, slice(call.attribute("start", 0), call.attribute("end")))
    return Range(0.0, MOST_ELEMENTS) if lengths is None else Range.of(lengths)


@rule("Size ArgMax ArgMin NonZero", integers=True)
def _index(call: Call) -> Range:
    return Range(0.0, MOST_ELEMENTS)


@rule("Range", integers=True)
def _steps(call: Call) -> Range | None:
    """Floats may be accumulated step by step, and stray."""
    return call.x | call.input(1) if call.math.dtype.is_integer() else None


def _within(x: Range, low: float, high: float) -> Range:
    """The numbers of x between two bounds."""
    ends = Range(max(x.low, low), min(x.high, high)) if x.low <= high and low <= x.high else Range()
    up, down = x.plus_inf and high == math.inf, x.minus_inf and low == -math.inf
    return ends | Range(plus_inf=up, minus_inf=down)


def _branch(call: Call, position: int) -> Range:
    """What a branch of Where can be while it is the one chosen."""
    found, value, holds = call.input(position), call.value(position), position == 1
    if (test := call.source(0, "IsNaN")) and test.value(0) is value:
        return Range(nan=found.nan) if holds else dataclasses.replace(found, nan=False)
    test = call.source(0, "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    if test is None or value not in test.node.inputs:
        return found
    is_first = test.value(0) is value
    other = test.input(1 if is_first else 0)
    if other.nan and not holds:
        return found
    if (test.node.op_type.startswith("Less") == is_first) == holds:
        numbers = _within(found, -math.inf, math.inf if other.plus_inf else other.high)
    else:
        numbers = _within(found, -math.inf if other.minus_inf else other.low, math.inf)
    return numbers | Range(nan=found.nan and not holds)


@rule("Where", integers=True)
def _chosen(call: Call) -> Range:
    possible = [1] * (call.x.high > 0) + [2] * (call.x.low < 1)
    return functools.reduce(operator.or_, (_branch(call, each) for each in possible), Range())
