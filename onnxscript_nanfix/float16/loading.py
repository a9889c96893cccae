"""Hold a conversion to what ONNX Runtime runs as users start it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.comparing import feeding, parts, searching
from onnxscript_nanfix.float16.planning import NO_FORM, Plan
from onnxscript_nanfix.graphs.weights import size_of_weights
from onnxscript_nanfix.runtimes import Feeds
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

# A larger model is run in parts. The CPU provider holds float32 copies of float16 weights, and its
# optimizer's time grows faster than the graph.
_MOST_BYTES, _MOST_NODES = 1 << 29, 8000
# With more nodes of an operator that fails, it is not worth finding out which of them do.
_FEW = 4


def failure(model: ir.Model, feeds: Feeds) -> str | None:
    """Why it can't run a model, if it can't."""
    feeds = feeding.in_the_types_of(model, feeds)
    try:
        if size_of_weights(model) < _MOST_BYTES and len(model.graph) < _MOST_NODES:
            OnnxRuntime().load(model)(feeds)
        else:
            outputs = [str(value.name) for value in model.graph.outputs]
            list(parts.watch(model, [feeds], OnnxRuntime(), outputs))
    except Exception as error:
        return first_line(error)
    return None


def make_loadable(
    plan: Plan, narrowed: Callable[[Sequence[ir.Node]], ir.Model], feeds: Feeds
) -> bool:
    """Widen the nodes that it can't run in float16. False if that is no help."""

    def fails(nodes: Sequence[ir.Node]) -> bool:
        return failure(narrowed(nodes), feeds) is not None

    while fails(nodes := plan.narrow_nodes()):
        if fails([]):
            return False
        guilty = nodes[searching.first(nodes[:-1], fails)]
        alike = [node for node in nodes if node.op_type == guilty.op_type]
        plan.keep(alike if len(alike) > _FEW else [guilty], NO_FORM)
    return True
