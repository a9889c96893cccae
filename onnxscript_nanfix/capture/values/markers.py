"""A marker is an assertion that a decision holds. Unlike a dead node, torch keeps it."""

from __future__ import annotations

import operator
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture.programs import size_in_example, value_of

aten = torch.ops.aten
_MESSAGE = "Python would decide otherwise on these values, in decision "
# In the metadata of a node, the numbers of the decisions that hold if it is true.
HOLDS = "onnxscript_nanfix.holds"


def leave(question: Any, answer: Any, number: int) -> None:
    """While torch traces."""
    if isinstance(answer, bool):
        holds = aten.scalar_tensor(question, dtype=torch.bool)
        holds = holds if answer else aten.logical_not(holds)
    else:
        holds = aten.scalar_tensor(question == answer, dtype=torch.bool)
    aten._assert_async.msg(holds, f"{_MESSAGE}{number}")


def note(module: torch.fx.GraphModule) -> None:
    """Before the exporter removes assertions."""
    for number, node in _asserted(module).items():
        node.meta.setdefault(HOLDS, []).append(number)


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


def note_assumptions(module: torch.fx.GraphModule) -> list[str | None]:
    """Take what a finished program asserts of values for its decisions, and return their lines.

    `draft_export` leaves such an assertion for each branch that it has followed.
    """
    found: Any = module.graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    asserted = dict.fromkeys(each.args[0] for each in found if isinstance(each.args[0], Node))
    kept = [each for each in asserted if _reads_values(each) and not _is_a_usual_bound(each)]
    for number, node in enumerate(kept):
        node.meta[HOLDS] = [number]
    return [_upstream.source_line(node.meta.get("stack_trace")) for node in kept]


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
    found: Any = module.graph.find_nodes(op="call_function", target=aten._assert_async.msg)
    ours = (node.args for node in found if node.args[1].startswith(_MESSAGE))
    return {int(message.removeprefix(_MESSAGE)): holds for holds, message in ours}


def conditions(program: ExportedProgram) -> list[Node]:
    """For each decision, the node that says whether it holds. Before or after decomposition."""
    found = {number: node for node in program.graph.nodes for number in node.meta.get(HOLDS, ())}
    found |= _asserted(program.graph_module)
    return [node for _, node in sorted(found.items())]


def add_outputs(model: ir.Model, program: ExportedProgram) -> None:
    """A last output for each decision, so that no pass drops its condition."""
    if nodes := conditions(program):
        values = {value.name: value for node in model.graph for value in node.outputs}
        for number, node in enumerate(nodes):
            model.graph.append(copy := ir.node("Identity", [values[node.name]]))
            holds = copy.outputs[0]
            holds.name, holds.dtype, holds.shape = f"holds_{number}", ir.DataType.BOOL, ir.Shape([])
            model.graph.outputs.append(holds)
