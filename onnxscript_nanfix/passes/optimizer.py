"""An optimizer that folds, fuses and cleans up like onnxscript's, but keeps values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import rewriter

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.passes import exact_rules, stock_rules


def _rewriting(rules: list[Any]) -> ir.passes.PassBase:
    return rewriter.RewritePass([_upstream.with_quick_refusal(rule) for rule in rules])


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
