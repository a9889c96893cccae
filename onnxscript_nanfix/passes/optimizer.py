"""An optimizer that folds, fuses and cleans up like onnxscript's, but keeps values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import rewriter
from onnxscript.rewriter import onnx_fusions

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.passes import exact_rules


def _has_float64(model: ir.Model) -> bool:
    nodes = model.graph.all_nodes()
    return any(value.dtype == ir.DataType.DOUBLE for node in nodes for value in node.outputs)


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
    rules = [
        *exact_rules.rules_for(model),
        *_upstream.default_rewrite_rules(without=exact_rules.UNSOUND),
    ]
    simplify = [
        _upstream.fold_constants_pass(unfolded),
        rewriter.RewritePass([_upstream.with_quick_refusal(rule) for rule in rules]),
        common.RemoveUnusedNodesPass(),
    ]
    common.RemoveUnusedNodesPass()(model)
    ir.passes.PassManager(simplify, steps=2, early_stop=True)(model)
    _clean_up(model)
    # The fused operators hold their epsilon in a float32 attribute.
    if not _has_float64(model):
        onnx_fusions.fuse(model)


@np.errstate(all="ignore")
def fold(model: ir.Model) -> None:
    """Fold and clean up what a later pass has added."""
    _upstream.fold_constants_pass(lambda _: False)(model)
    _clean_up(model)
