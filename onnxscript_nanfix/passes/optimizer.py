"""An optimizer that folds, fuses and cleans up like onnxscript's, but keeps values."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import rewriter

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.passes import exact_rules, stock_rules
from onnxscript_nanfix.passes.batch_norms import FoldBatchNormsPass
from onnxscript_nanfix.passes.naming import UniqueNamesPass

# onnxscript's rules are shared by the whole process, and each keeps the state of its match.
_RULES_LOCK = threading.Lock()


def _rewriting(rules: list[Any]) -> ir.passes.PassBase:
    return rewriter.RewritePass([_upstream.with_quick_refusal(rule) for rule in rules])


def _folding(unfolded: Callable[[ir.Node], bool]) -> ir.passes.PassBase:
    def stays(node: ir.Node) -> bool:
        # ONNX's reference implementation gives it only the digits of float32.
        is_wide_erf = node.op_type == "Erf" and node.outputs[0].dtype == ir.DataType.DOUBLE
        return is_wide_erf or unfolded(node)

    return _upstream.fold_constants_pass(stays)


class _CopyBranchConstantsPass(ir.passes.InPlacePass):
    """A branch that returns a constant gets an Identity, so that the constant can be shared."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for graph in model.graph.subgraphs():
            for position, value in enumerate(graph.outputs):
                if value.is_initializer():
                    graph.append(copy := ir.node("Identity", [value]))
                    graph.outputs[position], modified = copy.outputs[0], True
                    copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
        return ir.passes.PassResult(model, modified)


def _cleaning_up() -> ir.passes.PassBase:
    return ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        _CopyBranchConstantsPass(),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
        UniqueNamesPass(),
    )


class OptimizePass(ir.passes.InPlacePass):
    """Folds, fuses and cleans up, by the rules in `exact_rules.py` and `stock_rules.py`.

    Args:
        unfolded: Given the model and a node, whether that must not be folded.
    """

    def __init__(self, unfolded: Callable[[ir.Model, ir.Node], bool] = lambda *_: False) -> None:
        self._unfolded = unfolded

    # Folding a constant may rightly give a NaN or an infinity.
    @np.errstate(all="ignore")
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        passes = [
            common.RemoveUnusedNodesPass(),
            ir.passes.PassManager(
                [
                    _folding(functools.partial(self._unfolded, model)),
                    _rewriting([*exact_rules.rules_for(model), *stock_rules.simplifications()]),
                    FoldBatchNormsPass(),
                    common.RemoveUnusedNodesPass(),
                ],
                steps=2,
                early_stop=True,
            ),
            _cleaning_up(),
        ]
        if model.opset_imports.get("") == 23:
            fusions = [*stock_rules.opset_23_fusions(), *exact_rules.opset_23_fusions()]
            passes += [_rewriting(fusions), _cleaning_up()]
        with _RULES_LOCK:
            return ir.passes.Sequential(*passes)(model)


class OptimizeAfterPass(ir.passes.InPlacePass):
    """Runs a pass, and then the optimizer if that has changed anything."""

    def __init__(self, first: ir.passes.PassBase, optimizer: OptimizePass) -> None:
        self._first, self._optimizer = first, optimizer

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = self._first(model)
        if result.modified:
            self._optimizer(model)
        return result


class FoldAfterPass(ir.passes.InPlacePass):
    """Runs some passes, and then folds and cleans up what they have added, if anything."""

    def __init__(self, *passes: ir.passes.PassBase) -> None:
        self._passes = ir.passes.Sequential(*passes)

    @np.errstate(all="ignore")
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = self._passes(model)
        if result.modified:
            _folding(lambda _: False)(model)
            _cleaning_up()(model)
        return result
