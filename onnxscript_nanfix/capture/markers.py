"""A marker is an assertion that a decision holds. Unlike a dead node, torch keeps it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import frames
from onnxscript_nanfix.capture.calls import packet_name
from onnxscript_nanfix.capture.programs import origin, size_in_example, value_of
from onnxscript_nanfix.capture.ranks import is_rank_read
from onnxscript_nanfix.graphs.building import Builder

aten = torch.ops.aten
_MESSAGE = "Python would decide otherwise on these values, in decision "
_SQUEEZED = "squeeze() would drop this axis"
_ORIGINAL_NAME = "pkg.torch.onnx.original_node_name"
_ASSERT = aten._assert_async.msg
# In the metadata of a node, the numbers of the decisions that hold if it is true.
HOLDS = "onnxscript_nanfix.holds"
# In the metadata of a node in a subgraph, the line that asserts it.
_ASSERTED_AT = "onnxscript_nanfix.asserted_at"


def _assert(holds: Any, message: str, *, is_negated: bool = False) -> None:
    """While torch traces. It is no call of the model's, so no mode of functions hears of it."""
    with torch._C.DisableTorchFunction():
        flag = aten.scalar_tensor(holds, dtype=torch.bool)
        aten._assert_async.msg(aten.logical_not(flag) if is_negated else flag, message)
    if (mode := get_proxy_mode()) is not None:
        frames.give_line(next(iter(reversed(mode.tracer.graph.nodes))))


def leave(question: Any, answer: Any, number: int) -> None:
    holds = question if isinstance(answer, bool) else question == answer
    _assert(holds, f"{_MESSAGE}{number}", is_negated=answer is False)


def keep_assertion(claim: torch.SymBool) -> None:
    """torch would merge the model's own `torch._check` with what its operators assume."""
    if get_proxy_mode() is not None and not statically_known_true(claim):
        _assert(claim, "The model's own assertion fails")


def keep_rank(size: Any) -> None:
    """Of a size that follows from values, which `squeeze()` is taken not to drop."""
    _assert(size != 1, _SQUEEZED)


def is_ours(node: Node) -> bool:
    """Whether a node may be part of a marker."""
    return node.target in (aten.scalar_tensor.default, aten.logical_not.default, _ASSERT)


def note(module: torch.fx.GraphModule, count: int, *, keeps_all: bool) -> list[str | None]:
    """Before the exporter removes assertions. Gives the lines of those that are to be checked.

    Args:
        count: That of the decisions, after which they are numbered.
        keeps_all: For a finished program, whose assertions may stand for branches, as after
            `draft_export`. Otherwise an operator's bounds go, since its node enforces them.
    """
    for number, node in _asserted(module).items():
        node.meta.setdefault(HOLDS, []).append(number)
    for graph in _subgraphs(module).values():
        # Dynamo has traced these, and an assertion of the model's looks like an operator's.
        for claim, line in _claims(graph, keeps_all=True).items():
            claim.meta[_ASSERTED_AT] = line
    kept = _claims(module.graph, keeps_all=keeps_all)
    for number, claim in enumerate(kept, count):
        claim.meta.setdefault(HOLDS, []).append(number)
    return list(kept.values())


def _subgraphs(module: torch.fx.GraphModule) -> dict[str, torch.fx.Graph]:
    """Those of `cond` and the loops, by the names of the functions that they become."""
    found: Any = module.named_modules(remove_duplicate=False)
    return {name.replace(".", "__"): each.graph for name, each in found if name}


def _claims(graph: torch.fx.Graph, *, keeps_all: bool) -> dict[Node, str | None]:
    kept: dict[Node, str | None] = {}
    for node in graph.nodes:
        if node.args and isinstance(claim := node.args[0], Node) and is_kept(node, keeps_all):
            trace = node.meta.get("stack_trace") or claim.meta.get("stack_trace")
            kept.setdefault(claim, _upstream.source_line(trace))
    return kept


def is_kept(node: Node, keeps_all: bool) -> bool:
    claim: Any = node.args[0]
    if node.target == aten._assert_scalar.default:
        # Where two lengths differ, eager may broadcast, and torch reads one for the other.
        is_wanted = keeps_all or claim.target is operator.eq
        return is_wanted and _reads_values(claim) and not _is_a_usual_bound(claim)
    if packet_name(node.target) != "_assert_async" or "_assert_async" not in origin(node)[1]:
        return False
    message = str((*node.args[1:], "")[0])
    if message == _SQUEEZED:
        return any(
            each.target == aten.squeeze.default and is_rank_read(each) for each in node.graph.nodes
        )
    return not message.startswith(_MESSAGE)


def _reads_values(node: Node) -> bool:
    if node.target in (aten.item.default, aten._local_scalar_dense.default):
        return True
    if node.target == aten.sym_size.int:
        return size_in_example(value_of(node)) is None
    return not torch.is_tensor(value_of(node)) and any(map(_reads_values, node.all_input_nodes))


def _is_a_usual_bound(node: Node) -> bool:
    """torch asserts that a selection is from empty to whole, and that a flag is 0 or 1."""
    if node.target not in (operator.ge, operator.le) or not isinstance(size := node.args[0], Node):
        return False
    bound: Any = node.args[1]
    if node.target is operator.ge:
        return bound == 0 and size.target in (aten.sym_size.int, torch.sym_ite)
    is_selected = size.target == aten.sym_size.int
    return is_selected or (size.target is torch.sym_ite and bound == 1)


def unrecorded_branch(program: ExportedProgram) -> Node | None:
    """A truth value that Python has read, with no assertion of what it was."""
    found: Any = program.graph.find_nodes(op="call_function", target=aten.item.default)
    for node in found:
        if node.users or not isinstance(answer := value_of(node), torch.SymBool):
            continue
        # Saving loses the answers, and leaves only the trace of `bool()`.
        answers = answer.node.shape_env.real_tensor_prop_unbacked_vals
        if answer.node.expr in answers or node.args[0].target == aten.ne.Scalar:
            return node
    return None


def _asserted(module: torch.fx.GraphModule) -> dict[int, Node]:
    found: Any = module.graph.find_nodes(op="call_function", target=_ASSERT)
    ours = (node.args for node in found if node.args[1].startswith(_MESSAGE))
    return {int(message.removeprefix(_MESSAGE)): holds for holds, message in ours}


def conditions(program: ExportedProgram) -> list[Node]:
    """For each decision and each assertion that is kept, the node that says whether it holds."""
    found = {number: node for node in program.graph.nodes for number in node.meta.get(HOLDS, ())}
    found |= _asserted(program.graph_module)
    return [node for _, node in sorted(found.items())]


def add_outputs(model: ir.Model, program: ExportedProgram) -> None:
    """A last output for each of the `conditions`, so that no pass drops it."""
    if nodes := conditions(program):
        for number, holds in enumerate(_truths(model.graph, nodes)):
            holds.name = f"holds_{number}"
            model.graph.outputs.append(holds)


def inner_assertions(
    model: ir.Model, program: ExportedProgram
) -> Iterator[tuple[ir.Graph, dict[ir.Value, str | None]]]:
    """For each subgraph that has any: whether each of its assertions holds, and its line."""
    functions = {function.name: function.graph for function in model.functions.values()}
    for name, graph in _subgraphs(program.graph_module).items():
        if claims := [node for node in graph.nodes if _ASSERTED_AT in node.meta]:
            lines = (claim.meta[_ASSERTED_AT] for claim in claims)
            yield functions[name], dict(zip(_truths(functions[name], claims), lines, strict=True))


def _truths(graph: ir.Graph, nodes: Sequence[Node]) -> list[ir.Value]:
    """Adds a boolean scalar for each node to its translation."""
    build, truths = Builder(), []
    values = {value.name: value for node in graph for value in node.outputs}
    values |= {value.name: value for value in graph.inputs}
    values |= {x.metadata_props.get(_ORIGINAL_NAME): x for x in graph.initializers.values()}
    for node in nodes:
        holds = build.op("Identity", values[node.name].dtype, values[node.name])
        if getattr(value_of(node), "ndim", 0):
            holds = build.op("Squeeze", holds.dtype, holds)
        truths.append(build.cast(holds, ir.DataType.BOOL))
        truths[-1].shape = ir.Shape([])
    graph.extend(build.nodes)
    return truths
