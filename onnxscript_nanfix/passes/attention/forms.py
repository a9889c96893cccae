"""Give each attention of an export the cheapest form that its operands allow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.formulas.attention import fused, plain
from onnxscript_nanfix.formulas.attention.problem import Bounds, Options, Problem
from onnxscript_nanfix.formulas.marking import MarkingTracer
from onnxscript_nanfix.formulas.tracing import Tensor
from onnxscript_nanfix.passes.attention import bounds, by_hand, heads, masks
from onnxscript_nanfix.passes.attention.nodes import attentions, is_placeholder, operands
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.passes.shortening import replace_by_formula
from onnxscript_nanfix.passes.templates import Recorder
from onnxscript_nanfix.targets import Target

# A GPU has these in bfloat16. Scores that are to be wide are cast by the formulas.
_IN_BFLOAT16 = "Abs Add Attention Expand MatMul Mul Pad Sign Softmax Sub Where".split()


def _problem(node: ir.Node, known: Bounds, *given: Tensor) -> Problem:
    names = [field.name for field in dataclasses.fields(Options)]
    options = {name: each.value for name, each in node.attributes.items() if name in names}
    q, k, v, mask = (*given, None)[:4]
    return Problem(q, k, v, mask, Options(**options), known)  # type: ignore[arg-type]


def _placeholders(model: ir.Model) -> list[ir.Node]:
    return list(filter(is_placeholder, attentions(model)))


class ChooseFormsPass(ir.passes.InPlacePass):
    """Replaces the placeholders, in a graph that has been optimized around them.

    1. For CUDA, attention that is written by hand becomes a placeholder too.
    2. The masks that are not needed go.
    3. What no Attention node gets right is spelled out, and keeps the model's own arrangement of
       its heads, which other tools look for.
    4. The rest take their heads as they come, and become Attention nodes.
    """

    def __init__(self, target: Target, ranges: Callable[[ir.Graph], Ranges]) -> None:
        self._target, self._ranges_of = target, ranges
        # Whether a 16-bit attention has come to hold its scores in float32.
        self.has_wide_scores = False

    def _lower(
        self, node: ir.Node, known: Bounds, formula: Callable[[Problem], Tensor], opset: int
    ) -> None:
        tracer = MarkingTracer(
            Recorder(opset), opset=opset, exact=False, name="", is_for_cuda=self._target.is_cuda
        )
        tracer.bfloat16_operators = lambda: _IN_BFLOAT16
        given = [each for each in operands(node) if each is not None]
        replace_by_formula(node, lambda *xs: formula(_problem(node, known, *xs)), given, tracer)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        ranges, opset = self._ranges_of(model.graph), model.opset_imports.get("", 0)
        for node in _placeholders(model):
            for value, rank in zip(node.inputs, node.attributes["ranks"].as_ints(), strict=True):
                if value is not None and value.shape is None:
                    value.shape = ir.Shape([None] * rank)
        if self._target.is_cuda:
            by_hand.FindAttentionPass(lambda _: ranges)(model)
        if not _placeholders(model):
            return ir.passes.PassResult(model, False)
        masks.DropMasksPass(lambda _: ranges)(model)

        known = {node: bounds.of(node, ranges) for node in _placeholders(model)}
        for node in known:
            problem = _problem(node, known[node], *operands(node))
            if not problem.takes_a_node(opset, is_for_cuda=self._target.is_cuda):
                if plain.holds_wide_scores(problem):
                    self.has_wide_scores = True
                    # Then only the few heads are widened.
                    heads.share(node)
                self._lower(node, known[node], plain.attention, opset)
        for each in heads.passes_for(self._target):
            each(model)
        for node in _placeholders(model):
            self._lower(node, known[node], fused.attention, opset)
        common.NameFixPass()(model)
        return ir.passes.PassResult(model, True)
