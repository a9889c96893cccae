"""onnxscript's optimizer and its rules."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from onnxscript_nanfix._upstream.versions import required

if TYPE_CHECKING:
    import onnx_ir as ir


@required()
def restricted(rule: Any, condition: Callable[..., bool]) -> Any:
    """A copy of a rewrite rule that also needs `condition(last_node, **bindings)`."""
    copied, own = copy.copy(rule), rule._condition_function
    copied._condition_function = lambda at, **bound: (
        own(at, **bound) and condition(at.root, **bound)
    )
    return copied


@required()
def opset_23_fusions() -> tuple[Sequence[Any], ...]:
    """The rules for RMS norm and for rotary embedding."""
    from onnxscript.rewriter.rules.fusion import _rms_normalization, _rotary_embedding

    rotary = _rotary_embedding.rotary_embedding_rules
    return _rms_normalization.rms_normalization_rules, rotary.rules


@required()
def with_quick_refusal(rule: Any) -> Any:
    """A copy of a rewrite rule that passes over other operators than its own at once.

    Most of the optimizer's time otherwise goes into setting up matches that can't succeed, and for
    a pattern with two outputs each of them reads the whole graph.
    """
    root = rule._target_pattern.output_nodes[0].op_identifier()
    if root is None:
        return rule

    def try_rewrite(model: Any, graph: Any, node: ir.Node, **options: Any) -> Any:
        return rule.try_rewrite(model, graph, node, **options) if node.op_type == root[1] else None

    quick = copy.copy(rule)
    quick.try_rewrite = try_rewrite
    return quick


@required()
def fold_constants_pass(unfolded: Callable[[ir.Node], bool]) -> ir.passes.PassBase:
    """onnxscript's constant folding, set up as its optimizer does."""
    from onnxscript.optimizer import _constant_folding

    return _constant_folding.FoldConstantsPass(
        shape_inference=True,
        input_size_limit=_constant_folding.DEFAULT_CONSTANT_FOLD_INPUT_SIZE_LIMIT,
        output_size_limit=_constant_folding.DEFAULT_CONSTANT_FOLD_OUTPUT_SIZE_LIMIT,
        should_fold=lambda node: False if unfolded(node) else None,
    )
