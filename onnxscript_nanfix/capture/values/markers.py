"""A marker is an assertion that a decision holds. Unlike a dead node, torch keeps it."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import Node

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


def note(original: Any, module: torch.fx.GraphModule) -> Any:
    """Wraps the exporter's step that removes assertions."""
    for number, node in _asserted(module).items():
        node.meta.setdefault(HOLDS, []).append(number)
    return original(module)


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
