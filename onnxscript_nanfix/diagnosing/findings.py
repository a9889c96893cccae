"""From a fault among the nodes of a file to a finding."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import json
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.comparing import comparer
from onnxscript_nanfix.comparing.comparer import Mismatch, Tolerance, is_float
from onnxscript_nanfix.comparing.placing import Fault
from onnxscript_nanfix.comparing.report import Finding, listed
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.comparing.summaries import Summary
from onnxscript_nanfix.diagnosing import cures
from onnxscript_nanfix.diagnosing.excluding import Advice
from onnxscript_nanfix.graphs.typing import reads
from onnxscript_nanfix.runtimes import hanging

_TO_FLOAT16 = "to_float16() or the command float16, which keeps this step in float32"
_IN_THE_MODEL = "none in the file: guard this step in the model, as with an epsilon or a clamp"


def title(node: ir.Node) -> str:
    return f"{node.op_type} {node.name!r}"


def module_of(node: ir.Node) -> str | None:
    with contextlib.suppress(ValueError, SyntaxError, IndexError, KeyError, TypeError):
        return str(ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2])
    if not (node.name or "").startswith("/"):
        return None
    # The TorchScript exporter names a node by its path, and repeats the name of a container.
    path: list[str] = []
    for scope in str(node.name).split("/")[1:-1]:
        repeats = path and scope.startswith(f"{path[-1]}.")
        path[len(path) - bool(repeats) :] = [scope]
    return ".".join(path)


def _summary(array: Any) -> Summary | None:
    return Summary.of(array) if isinstance(array, np.ndarray) and is_float(array) else None


def at_node(side: Side, node: ir.Node, label: str, feeds: Any, **fields: Any) -> Finding:
    ranges = {str(value.name): _summary(side.known(value)) for value in reads(node)}
    return Finding(
        node=node.name,
        op=node.op_type,
        source=_upstream.recorded_source(node),
        module=module_of(node),
        input=label,
        inputs=dict(feeds),
        ranges={name: str(each) for name, each in ranges.items() if each},
        **fields,
    )


def of_a_hang(stop: hanging.Stop, label: str, feeds: Any) -> Finding:
    return Finding(
        op=stop.op_type,
        node=stop.node,
        input=label,
        inputs=dict(feeds),
        expected=None,
        actual=None,
        stage="kernel",
        fix="repair()",
        effect=f"{stop.text}.",
    )


def of_a_missing_output(name: str, label: str) -> Finding:
    effect = f"The reference has the output {name!r}, and the model doesn't."
    return Finding(input=label, inputs={}, expected=None, actual=None, effect=effect)


def at_the_outputs(
    names: Sequence[str], actual: list[np.ndarray], expected: list[np.ndarray], tolerance: Tolerance
) -> tuple[Mismatch, str]:
    """The difference of the output that is farthest off, and its description."""
    differences = comparer.compare_all(actual, expected, tolerance)
    worst = max(differences, key=lambda n: comparer.distance(actual[n], expected[n], tolerance, n))
    return differences[worst], differences[worst].describe(f"Output {names[worst]!r}")


def _summaries(fault: Fault, name: str | None) -> tuple[Summary, Summary] | None:
    ours = _summary(fault.candidate.trace.get(str(name)))
    theirs = _summary(fault.reference.trace.get(fault.pairs.get(str(name), "")))
    return (ours, theirs) if ours and theirs else None


def _first_special_after(fault: Fault) -> ir.Value | None:
    reached = {fault.value}
    for node in fault.candidate.model.graph:
        for value in node.outputs if reached.intersection(reads(node)) else ():
            reached.add(value)
            if (found := _summaries(fault, value.name)) and found[0].specials != found[1].specials:
                return value
    return None


def _of_narrow_floats(fault: Fault) -> tuple[Fault, str]:
    """What a node does that computes rightly. The fault moves on to where a 0 does its harm."""
    if (found := _summaries(fault, fault.value.name)) is None:
        return fault, "It decides otherwise, since its operands are rounded otherwise"
    ours, theirs = found
    if ours.nans > theirs.nans:
        return fault, f"It makes {ours.nans - theirs.nans} NaN in {ours.dtype}"
    if ours.infinities > theirs.infinities:
        return fault, f"It overflows {ours.dtype}: wider, it reaches {theirs.largest:.3g}"
    if not (ours.zeros > theirs.zeros and theirs.smallest < ours.tiny):
        return fault, f"It loses its digits in {ours.dtype}"
    if (later := _first_special_after(fault)) is None:
        return fault, f"It underflows {ours.dtype}"
    moved, happens = _of_narrow_floats(dataclasses.replace(fault, value=later))
    return moved, f"{happens}, after {title(fault.node)} has underflowed to 0"


def _of_its_own(own: Mismatch) -> str:
    if own.kind == "special" and math.isnan(own.expected):
        return "It loses a NaN"
    return own.describe("On the same operands as in the reference, its result")


def of_a_fault(
    fault: Fault,
    candidate: Side,
    actual: list[np.ndarray],
    expected: list[np.ndarray],
    tolerance: Tolerance,
    label: str,
) -> Finding:
    """`candidate` is the whole model, and `actual` and `expected` are the outputs of the sides."""
    seen = comparer.distance_of_all(actual, expected, tolerance)

    def is_mended(outputs: list[np.ndarray]) -> bool:
        return comparer.distance_of_all(outputs, expected, tolerance) < max(seen / 4, min(seen, 1))

    fix, remedy = None, "none is known"
    if fault.is_fusion:
        happens = (
            "The runtime's optimizer fuses it wrongly: it is right once its result is an output"
        )
    elif fault.own:
        happens = _of_its_own(fault.own)
    else:
        fault, happens = _of_narrow_floats(fault)
        is_half = fault.value.dtype == ir.DataType.FLOAT16
        fix, remedy = ("to_float16()", _TO_FLOAT16) if is_half else (None, _IN_THE_MODEL)
    if not fix and (fix := cures.repair_for(fault, candidate, is_mended)):
        remedy = f"{fix} or the command repair, confirmed by trying"
    if len(fault.nodes) > 1:
        happens += f". It is one of {listed(list(map(title, fault.nodes)))}"
    if fault.within:
        happens += f". It lies inside {' in '.join(map(title, reversed(fault.within)))}"
    mismatch, effect = at_the_outputs(candidate.output_names, actual, expected, tolerance)
    return at_node(
        *(fault.candidate, fault.node, label, candidate.feeds),
        expected=mismatch.expected,
        actual=mismatch.actual,
        effect=f"{happens}. {effect}.",
        stage="runtime optimizer" if fault.is_fusion else None,
        fix=fix,
        _remedy=remedy,
        _mismatch=mismatch,
    )


def in_both_files(finding: Finding, fault: Fault) -> Finding:
    """With the reference's node, and what that records where the candidate's doesn't."""
    if (other := fault.counterpart) is None:
        return finding
    others = f" The reference has {listed(list(map(title, fault.other_nodes)))} there."
    return dataclasses.replace(
        finding,
        effect=finding.effect + others * (1 < len(fault.other_nodes) <= 3),
        reference_node=other.name,
        source=finding.source or _upstream.recorded_source(other),
        module=module_of(other) if finding.module is None else finding.module,
    )


def unplaced(
    candidate: Side,
    actual: list[np.ndarray],
    expected: list[np.ndarray],
    tolerance: Tolerance,
    label: str,
) -> Finding:
    mismatch, effect = at_the_outputs(candidate.output_names, actual, expected, tolerance)
    return Finding(
        input=label,
        inputs=dict(candidate.feeds),
        expected=mismatch.expected,
        actual=mismatch.actual,
        effect=f"{effect}.",
        _mismatch=mismatch,
    )


def of_quantization(
    advice: Advice, candidate: Side, seen: Finding, names: Collection[str]
) -> Finding:
    """`seen` has the difference of the outputs, and `names` are those of the file's nodes."""
    dearest = next(iter(advice.costs))
    nodes = candidate.model.graph.all_nodes()
    node = next((each for each in nodes if each.name in (dearest, f"{dearest}_quant")), None)
    fix: str | None = f"nodes_to_exclude={json.dumps(advice.excluded, ensure_ascii=False)}"
    remedy = f"{fix} for ONNX Runtime's quantizer, confirmed by trying"
    if not all(each in names or f"{each}_quant" in names for each in advice.excluded):
        fix = None
        remedy = (
            "none yet, since the quantizer excludes nodes by their names, and these have none. "
            "Name the float model's nodes, quantize it again, and diagnose that"
        )
    return dataclasses.replace(
        seen,
        node=dearest,
        op=node.op_type if node else "QuantizeLinear",
        source=_upstream.recorded_source(node) if node else None,
        module=module_of(node) if node else None,
        effect=f"Quantization spoils the outputs, and this node costs them most. {seen.effect}",
        costs=advice.costs,
        fix=fix,
        _remedy=remedy,
    )


def of_the_model_itself(side: Side, outputs: list[np.ndarray], label: str) -> Finding | None:
    """A NaN or an infinity that wider floats give too, if a node makes it from numbers."""
    for made, test in (("a NaN", np.isnan), ("an infinity", np.isinf)):

        def has_it(value: ir.Value, test: Any = test) -> bool:
            array = side.known(value)
            return isinstance(array, np.ndarray) and is_float(array) and bool(test(array).any())

        for value, array in zip(side.model.graph.outputs, outputs, strict=True):
            if not (is_float(array) and test(array).any()):
                continue
            source: ir.Value | None = value
            while source is not None and (node := source.producer()):
                source = next(filter(has_it, reads(node)), None)
            if source is None and node and not node.op_type.startswith("Constant"):
                index = np.argwhere(test(array))[0].tolist()
                found = array[tuple(index)].item()
                return at_node(
                    *(side, node, label, side.feeds),
                    expected=found,
                    actual=found,
                    effect=f"It makes {made}, in wider floats too. "
                    f"Output {value.name!r} is {found} at {index}.",
                    _remedy=_IN_THE_MODEL,
                )
    return None
