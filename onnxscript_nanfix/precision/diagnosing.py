"""`diagnose()`."""

from __future__ import annotations

import ast
import bisect
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.comparing import parts
from onnxscript_nanfix.comparing.damage import Damage, Level, arrays, damage
from onnxscript_nanfix.comparing.report import Finding, Report
from onnxscript_nanfix.comparing.tolerances import is_float
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.graphs.typing import flattened, reads
from onnxscript_nanfix.precision import feeding, widening
from onnxscript_nanfix.precision.summaries import Summary, summarize
from onnxscript_nanfix.runtimes import Feeds, Runner, Runtime
from onnxscript_nanfix.runtimes.registry import get_runtime
from onnxscript_nanfix.runtimes.strict import Strict

_CURES = {
    "to_float16()": "to_float16() or the command float16, which keeps this step in float32",
    "repair()": "repair() or the command repair, which guards this node",
    None: "none in the file: guard this step in the model, as with an epsilon or a clamp",
}


@dataclasses.dataclass
class _Case:
    """One model on one input."""

    model: ir.Model
    wide: ir.Model
    label: str
    feeds: Feeds
    runtime: Runtime
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self.progress(f"running {self.label}")
        self.nodes = list(self.model.graph)
        (self.actual,) = parts.outputs_of(self.model, [self.feeds], self.runtime)
        (self.expected,) = parts.outputs_of(self.wide, [self.feeds], Strict())
        self.damage = damage(self.actual, self.expected)
        self.own: dict[str, Summary] = {}
        self.reference: dict[str, Summary] = {}

    def watch(self) -> None:
        self.progress(f"reading every value of {self.label}")
        self.own = summarize(self.model, [self.feeds], self.runtime)
        self.reference = summarize(self.wide, [self.feeds], Strict())

    def first_harmful(self) -> int:
        """The position of the node up to which the narrow floats suffice to do the damage."""

        def is_damaged(last: int) -> bool:
            self.progress(f"trying wide floats after node {last + 1} of {len(self.nodes)}")
            try:
                (outputs,) = parts.outputs_of(
                    widening.widened(self.model, last + 1), [self.feeds], Strict()
                )
            except ValueError:
                raise  # A model that doesn't load says nothing about the damage.
            except Exception:
                return True  # Such as an index out of range.
            return damage(outputs, self.expected).level >= self.damage.level

        return bisect.bisect_left(range(len(self.nodes)), True, key=is_damaged)

    def pairs(self, node: ir.Node) -> list[tuple[Summary, Summary]]:
        names = (str(each.name) for each in node.outputs)
        return [
            (self.own[n], self.reference[n]) for n in names if n in self.own and n in self.reference
        ]

    def departs(self, node: ir.Node) -> bool:
        return any(own.specials != wide.specials for own, wide in self.pairs(node))

    def underflows(self, node: ir.Node) -> bool:
        return any(
            own.zeros > wide.zeros and wide.smallest < own.tiny for own, wide in self.pairs(node)
        )


def _reaching(nodes: list[ir.Node], first: ir.Node) -> list[ir.Node]:
    """A node and those that depend on it, in order."""
    found = {first: None}
    for node in nodes:
        if any(value.producer() in found for value in reads(node)):
            found[node] = None
    return list(found)


def _leading_to(nodes: list[ir.Node], output: ir.Value) -> list[ir.Node]:
    found = {output.producer()}
    for node in reversed(nodes):
        found |= {value.producer() for value in reads(node)} if node in found else set()
    return [node for node in nodes if node in found]


def _name(node: ir.Node) -> str:
    return node.name or str(node.outputs[0].name)


def _module(node: ir.Node) -> str | None:
    with contextlib.suppress(ValueError, SyntaxError, IndexError, KeyError, TypeError):
        return str(ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2])
    # The TorchScript exporter names a node by its path.
    return ".".join(_name(node).split("/")[1:-1]) or None


def _what_happens(case: _Case, node: ir.Node) -> tuple[str, str | None]:
    """What the node does, and the cure."""
    own, wide = next(
        (p for p in case.pairs(node) if p[0].specials != p[1].specials), case.pairs(node)[0]
    )
    cure = "to_float16()" if own.dtype == "float16" else None
    if own.nans > wide.nans:
        return f"It makes {own.nans - wide.nans} NaN in {own.dtype}", cure
    if own.nans < wide.nans:
        return "It loses a NaN", "repair()"
    if own.infinities > wide.infinities:
        return f"It overflows {own.dtype}: wider, it reaches {wide.largest:.3g}", cure
    if own.specials != wide.specials:
        return "It turns an infinity into a number", "repair()"
    return (
        f"It {'underflows' if case.underflows(node) else 'loses its digits in'} {own.dtype}",
        cure,
    )


def _finding(case: _Case, node: ir.Node, happens: str, cure: str | None, seen: Damage) -> Finding:
    name = case.model.graph.outputs[min(seen.output, len(case.actual) - 1)].name
    actual: Any
    expected: Any
    actual, expected = (arrays(each)[seen.output] for each in (case.actual, case.expected))
    if actual.shape == expected.shape:
        actual, expected = actual[seen.index].item(), expected[seen.index].item()
        effect = f"is {actual:.6g} at {list(seen.index)}, where wider floats give {expected:.6g}"
    else:
        actual, expected = list(actual.shape), list(expected.shape)
        effect = f"has shape {actual}, where wider floats give {expected}"
    return Finding(
        node=_name(node),
        op=node.op_type,
        source=_upstream.recorded_source(node),
        module=_module(node),
        input=case.label,
        inputs=dict(case.feeds),
        ranges={str(v.name): str(case.own[v.name]) for v in reads(node) if v.name in case.own},
        expected=expected,
        actual=actual,
        effect=f"{happens}. Output {name!r} {effect}; {seen.count} of its elements are affected.",
        fix=cure,
        _remedy=_CURES[cure],
    )


def _of_narrow_floats(case: _Case) -> Finding | None:
    case.watch()
    position = case.first_harmful()
    if position < len(case.nodes):
        origin = case.nodes[position]
        follows = (
            case.departs(origin) or case.underflows(origin) or case.damage.level == Level.SPECIAL
        )
        suspects = _reaching(case.nodes, origin) if follows else []
    else:
        # The fault is this runtime's own, since "strict" doesn't have it.
        suspects = _leading_to(case.nodes, case.model.graph.outputs[case.damage.output])
        origin = next(filter(case.departs, suspects), suspects[-1])
    node = next(filter(case.departs, suspects), origin)
    if not (case.departs(node) or case.underflows(node) or case.damage.level >= Level.GROSS):
        return None
    happens, cure = _what_happens(case, node) if case.pairs(node) else ("It goes wrong", None)
    if node is not origin and case.underflows(origin):
        happens += f", after {origin.op_type} {_name(origin)!r} has underflowed to 0"
    return _finding(case, node, happens, cure, case.damage)


def _of_the_model_itself(case: _Case) -> Finding | None:
    """A NaN or an infinity that wider floats give too, if a node makes it from numbers."""
    for count, test in (("nans", np.isnan), ("infinities", np.isinf)):
        for position, (value, array) in enumerate(
            zip(case.model.graph.outputs, case.actual, strict=True)
        ):
            if not (isinstance(array, np.ndarray) and is_float(array) and test(array).any()):
                continue
            if not case.own:
                case.watch()
            source: ir.Value | None = value
            node = None
            while source is not None and (node := source.producer()):
                source = next(
                    (
                        v
                        for v in reads(node)
                        if v.name in case.own and getattr(case.own[v.name], count)
                    ),
                    None,
                )
            if node is not None and not node.op_type.startswith("Constant"):
                index = tuple(map(int, np.argwhere(test(array))[0]))
                seen = Damage(
                    Level.SPECIAL, output=position, index=index, count=int(test(array).sum())
                )
                made = "a NaN" if count == "nans" else "an infinity"
                return _finding(case, node, f"It makes {made}, in wider floats too", None, seen)
    return None


def run_diagnosis(
    model: ir.Model, inputs: Mapping[str, Any], runtime: Runtime, progress: Callable[[str], None]
) -> Report:
    """`diagnose()`, with labelled inputs and a report of its progress."""
    model, notes, findings = flattened(model), [], dict[str | None, Finding]()
    feeds = feeding.fitted(inputs, model) or feeding.made_up(model)
    if not inputs:
        notes.append("No inputs were given, so one was made up. Real ones may reach farther.")
    wide = widening.widened(model)
    for label, each in feeds.items():
        case = _Case(model, wide, label, each, runtime, progress)
        finding = _of_narrow_floats(case) if case.damage.level else None
        if finding := finding or _of_the_model_itself(case):
            findings.setdefault(finding.node, finding)
        elif case.damage.level:
            notes.append(f"On {label}, rounding takes a row's cosine to {case.damage.cosine:.5f}.")
    shapes = (", ".join(f"{n} {list(x.shape)}" for n, x in each.items()) for each in feeds.values())
    beyond = ["Other inputs, and a GPU's own kernels and fusions."]
    return Report(
        findings=tuple(findings.values()),
        compared=len(feeds),
        notes=tuple(notes),
        runtime=str(runtime),
        inputs=tuple(feeds),
        shapes=tuple(dict.fromkeys(shapes)),
        not_examined=(*beyond, *["What follows the first fault on an input."] * bool(findings)),
        _kinds={"given" if inputs else "made up": len(feeds)},
        _verdicts=("The model matches a wider run of itself", "The model goes wrong"),
    )


def diagnose(
    onnx_model: onnx.ModelProto | ir.Model | str | os.PathLike[str],
    inputs: Iterable[Mapping[str, np.ndarray]] | None = None,
    *,
    runtime: str | Runner = "strict",
) -> Report:
    """Name the first node where a NaN or an infinity is made or lost, and spoils an output.

    The model runs beside a copy of itself in wider floats. It needs no torch.

    Args:
        onnx_model: A `ModelProto`, an `ir.Model` or a path.
        inputs: A dict of arrays for each run. Without any, one is made up from the signature.
        runtime: What runs the model. "strict" gives every value its declared dtype, as a GPU does.
    """
    chosen = get_runtime(runtime)
    return run_diagnosis(
        loading.as_ir(onnx_model), feeding.labelled(inputs), chosen, lambda _: None
    )
