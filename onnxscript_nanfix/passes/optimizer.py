"""An optimizer that folds, fuses and cleans up like onnxscript's, but keeps values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import rewriter

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.passes import exact_rules, stock_rules


def _rewriting(rules: list[Any]) -> ir.passes.PassBase:
    return rewriter.RewritePass([_upstream.with_quick_refusal(rule) for rule in rules])


@contextlib.contextmanager
def forgetting_axes(model: ir.Model, names: Collection[str]) -> Iterator[None]:
    """Hide the names that several axes share, since the optimizer takes those axes for equal."""
    graph = model.graph
    shapes = [value.shape for value in (*graph.inputs, *graph.outputs)]

    def known(size: Any) -> Any:
        return size if isinstance(size, int) or not any(n in str(size) for n in names) else None

    for each in model.graphs() if names else ():
        for value in (*each.inputs, *(value for node in each for value in node.outputs)):
            value.shape = None if value.shape is None else ir.Shape(map(known, value.shape))
    yield
    for value, shape in zip((*graph.inputs, *graph.outputs), shapes, strict=True) if names else ():
        value.shape = shape


def _clean_up(model: ir.Model) -> None:
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


# Folding a constant may rightly give a NaN or an infinity.
@np.errstate(all="ignore")
def optimize(model: ir.Model, unfolded: Callable[[ir.Node], bool]) -> None:
    """Optimize a model in place, but fold no node for which `unfolded` is true."""
    rules = [*exact_rules.rules_for(model), *stock_rules.simplifications()]
    simplify = [
        _upstream.fold_constants_pass(unfolded),
        _rewriting(rules),
        common.RemoveUnusedNodesPass(),
    ]
    common.RemoveUnusedNodesPass()(model)
    ir.passes.PassManager(simplify, steps=2, early_stop=True)(model)
    _clean_up(model)
    if (
        model.opset_imports.get("") == 23
        and _rewriting(stock_rules.opset_23_fusions())(model).modified
    ):
        _clean_up(model)


@np.errstate(all="ignore")
def fold(model: ir.Model) -> None:
    """Fold and clean up what a later pass has added."""
    _upstream.fold_constants_pass(lambda _: False)(model)
    _clean_up(model)
