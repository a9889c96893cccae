"""Turn a suspect into a finding: the one operator, the stage at fault, and a fix that works."""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx.reference
import torch
from torch.fx import Node

from onnxscript_nanfix import ops, targets
from onnxscript_nanfix._upstream import recorded_fx_node
from onnxscript_nanfix.capture.inputs import to_array
from onnxscript_nanfix.capture.programs import is_promotion, origin
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.locating import Suspect, own_error
from onnxscript_nanfix.checking.program import Run, is_tensor, producer
from onnxscript_nanfix.checking.snippet import NotPlain, Snippet
from onnxscript_nanfix.checking.source import innermost_source, module_of
from onnxscript_nanfix.comparing.comparer import POINTWISE_ROUNDING
from onnxscript_nanfix.comparing.report import Finding
from onnxscript_nanfix.exporting import exporter
from onnxscript_nanfix.exporting.table import translation_table
from onnxscript_nanfix.measuring.measurement import run_measurement
from onnxscript_nanfix.runtimes import registry

_MOST_TRIED_ALONE = 6
# Within this, a value counts as what a guessed cause would give.
_GUESS_RTOL = 4 * float(np.finfo(np.float32).eps)
# What a decomposition is glued together with. The operator that was decomposed says more.
_GLUE = ("aten.where.", "aten.scalar_tensor.", "prims.")


class _Trial:
    """Exports of a few operators alone, compared with eager on the inputs that they had."""

    def __init__(self, nodes: Sequence[Node], suspect: Suspect, candidate: Candidate) -> None:
        self.nodes, self._run, self._candidate = nodes, suspect.run, candidate
        self.runtime = candidate.runtime
        self._zeros_matter = suspect.mismatch.kind == "zero"
        self._wrong_dtype = suspect.actual.dtype if suspect.mismatch.kind == "dtype" else None
        self.snippet = Snippet(nodes, suspect.run.values)

    def export(self, export: Callable[..., Any] = torch.onnx.export, **options: Any) -> Any:
        model, args = self.snippet.model(), tuple(self.snippet.args)
        return export(model, args, opset_version=self._candidate.opset, verbose=False, **options)

    def is_right(self, program: Any, *, on_reference: bool = False) -> bool:
        inputs = zip(program.model.graph.inputs, self.snippet.args, strict=True)
        feeds = {value.name: to_array(x) for value, x in inputs}
        if on_reference:
            with np.errstate(all="ignore"):
                results: Any = onnx.reference.ReferenceEvaluator(program.model_proto).run(
                    None, feeds
                )
        else:
            results = self.runtime.load(program.model)(feeds)
        if self._wrong_dtype is not None and results[0].dtype == self._wrong_dtype:
            return False
        error = own_error(self.nodes, np.asarray(results[0]), self._run)
        return error is None or (error.kind == "zero" and not self._zeros_matter)

    def works(self, make: Callable[[], Any], **how: bool) -> bool:
        """Like `is_right`, but an export that fails, or fails to run, is just wrong."""
        try:
            return self.is_right(make(), **how)
        except Exception:
            return False

    @functools.cached_property
    def translated(self) -> Any:
        return self.export(optimize=False)


def _value_without(skipped: Node, nodes: Sequence[Node], run: Run) -> list[Any]:
    """The last node's value if `skipped` handed on one of its operands, for each of them."""
    results = []
    for operand in filter(is_tensor, skipped.all_input_nodes):
        values = {skipped: run.values[operand]}
        with contextlib.suppress(RuntimeError, IndexError), torch.no_grad():
            for node in nodes[nodes.index(skipped) + 1 :]:
                args, kwargs = torch.fx.map_arg(
                    (node.args, node.kwargs),
                    lambda n, new=values: new.get(n, run.values[n]),  # type: ignore[misc]
                )
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            results.append(values[nodes[-1]])
    return results


def _deleted(suspect: Suspect) -> Node | None:
    """The arithmetic whose absence would give what ONNX gave."""
    index, actual = suspect.mismatch.index, suspect.actual
    if suspect.mismatch.kind in ("dtype", "shape"):
        return None
    for node in suspect.nodes:
        if str(node.target).startswith(("aten.add.", "aten.sub.", "aten.mul.", "aten.div.")):
            for value in map(to_array, _value_without(node, suspect.nodes, suspect.run)):
                if value.shape == actual.shape and np.allclose(
                    value[index], actual[index], _GUESS_RTOL, 0, equal_nan=True
                ):
                    return node
    return None


def _operators(nodes: Sequence[Node]) -> list[Node]:
    real = [n for n in nodes if n.target is not operator.getitem and not is_promotion(n)]
    return real or [producer(nodes[-1])]


def _culprit(suspect: Suspect, candidate: Candidate) -> Node:
    operators = _operators(suspect.nodes)
    if len(operators) > 1 and suspect.stage is None:
        if deleted := _deleted(suspect):
            return deleted
        for node in list(filter(is_tensor, operators))[-_MOST_TRIED_ALONE:]:
            trial = _Trial([node], suspect, candidate)
            if not trial.works(lambda: trial.translated):  # noqa: B023
                return node
    return operators[-1]


def _is_only_cast_after(culprit: Node, nodes: Sequence[Node]) -> bool:
    return all(node is culprit or "convert_element_type" in str(node.target) for node in nodes)


def _stage(trial: _Trial, suspect: Suspect) -> str:
    if suspect.mismatch.kind in ("dtype", "shape"):
        return "translation"
    if trial.works(lambda: trial.translated):
        # If the stock export is right even when optimized, the model has a translation of its own.
        return "translation" if trial.works(trial.export) else "export optimizer"
    # The nodes mean the right thing if ONNX's reference implementation gets it from them.
    return "kernel" if trial.works(lambda: trial.translated, on_reference=True) else "translation"


def _fix(trial: _Trial, culprit: Node) -> str | None:
    """The first remedy that makes the operators right: a fix of the culprit, or else `export()`."""
    if trial.works(trial.export):
        # Alone they don't show the fault, so any remedy would seem to cure it.
        return None

    def owners(node: Node) -> list[str]:
        overload = getattr(node.target, "name", str)()
        fixes = sorted(ops.fixes(), key=lambda fix: fix.exact)
        return [fix.name for fix in fixes if overload in fix.overloads]

    # The exporter makes an operator's promotion, and its result, into nodes of their own.
    parts = [culprit, *filter(is_promotion, culprit.all_input_nodes)]
    parts += [node for node in trial.nodes if origin(node)[0] == origin(culprit)[0]]
    for name in dict.fromkeys(name for node in parts for name in owners(node)):
        table = translation_table(only=[name])
        if trial.works(functools.partial(trial.export, custom_translation_table=table)):
            return name
    for remedy, options in _exports(trial):
        if trial.works(functools.partial(trial.export, exporter.export, **options)):
            return remedy
    return None


def _exports(trial: _Trial) -> Iterator[tuple[str, dict[str, Any]]]:
    """Calls of `export()` as a user would write them, with their options, the cheapest first."""
    yield "export()", {}
    if (own := registry.name_of(trial.runtime)) in targets.SHIPPED[1:]:
        yield f'export(target="{own}")', {"target": own}
    yield "export(exact=True)", {"exact": True}
    if own in (targets.DEFAULT, "strict"):
        return
    yield 'export(target="portable")', {"target": "portable"}
    with contextlib.suppress(ValueError, torch.onnx.OnnxExporterError):
        graph = trial.export(exporter.export).model.graph
        measured = run_measurement(trial.runtime, only={n.op_type for n in graph.all_nodes()})
        yield "export(target=measure(runtime))", {"target": measured}


def _remedy(name: str | None) -> str:
    fix = next((fix for fix in ops.fixes() if fix.name == name), None)
    if fix is None:
        return f"onnxscript_nanfix.{name}, confirmed by trying" if name else "none is known"
    return f"{fix.name}{' (exact=True)' * fix.exact}, confirmed by trying. {fix.summary}"


def diagnose(
    suspect: Suspect, candidate: Candidate, run_eager: Callable[[], object], **shown: Any
) -> Finding:
    """`shown` holds the finding's fields that say which input and output showed the fault."""
    culprit, stage, fix, script = _operators(suspect.nodes)[-1], suspect.stage, None, None
    with contextlib.suppress(NotPlain), warnings.catch_warnings(action="ignore"):
        culprit = _culprit(suspect, candidate)
    source = innermost_source(culprit, run_eager)
    with contextlib.suppress(NotPlain), warnings.catch_warnings(action="ignore"):
        trial = _Trial(suspect.nodes, suspect, candidate)
        stage = stage or _stage(trial, suspect)
        if suspect.mismatch.kind == "dtype" and _is_only_cast_after(culprit, suspect.nodes):
            # The cast back that our own decomposition adds would hide the fault.
            trial.snippet = Snippet([culprit], suspect.run.values)
        fix = _fix(trial, culprit)
        if suspect.stage != "runtime optimizer":
            trial.snippet.shrink_to(suspect.mismatch.index)
        dtype = suspect.actual.dtype
        if "bfloat16" in str([dtype, *(x.dtype for x in trial.snippet.args)]):
            raise NotPlain("A script can't hand bfloat16 to ONNX Runtime.")
        script = trial.snippet.script(
            where=f"{culprit.target} at {source}",
            opset=candidate.opset,
            provider=getattr(candidate.runtime, "provider", "CPUExecutionProvider"),
            zeros_matter=suspect.mismatch.kind == "zero",
            rtol=POINTWISE_ROUNDING * float(np.finfo(dtype).eps) if dtype.kind == "f" else 0,
        )

    name = str(culprit.target)
    if name.startswith(_GLUE):
        name = origin(culprit)[1]
    made = (n for n in candidate.model.graph if (recorded_fx_node(n) or "?")[0] == culprit.name)
    return Finding(
        op=name,
        node=next((node.name for node in made), None),
        source=source,
        module=module_of(culprit),
        expected=suspect.mismatch.expected,
        actual=suspect.mismatch.actual,
        stage=stage,
        fix=fix,
        _mismatch=suspect.mismatch,
        _is_at_the_operator=True,
        _script=script,
        _remedy=_remedy(fix),
        **shown,
    )
