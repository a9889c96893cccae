"""Reading an exported program and the nodes of its FX graph."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.onnx._internal.exporter import _core

from onnxscript_nanfix._upstream import required, unsupported
from onnxscript_nanfix.capture import caches
from onnxscript_nanfix.capture.calls import is_pointwise
from onnxscript_nanfix.capture.inputs import Axis

# How torch.export names the inputs that hold parameters, buffers and constants.
WEIGHT_PREFIXES = ("p_", "b_", "c_")


@required()
def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    return _core.torch_dtype_to_onnx_dtype(dtype)


def value_of(argument: Any) -> Any:
    """The fake tensor or the size that a node gives. Any other argument is its own value."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def size_in_example(size: Any) -> int | None:
    """None for a size that depends on the data."""
    return size if isinstance(size, int) else size.node.hint


def assumed_ratio(size: Any, number: Any) -> int | None:
    """The `k` for which the capture has taken a dynamic `size // k` for this number, if any."""
    # A 1 is far more often written out than read from an axis.
    if not (isinstance(size, torch.SymInt) and isinstance(number, int) and number > 1):
        return None
    example = size_in_example(size)
    if example is None or example < number:
        return None
    if statically_known_true(size == example):
        # That settles every quotient too, so it is no sign that one was read.
        return 1 if example == number else None
    ratio = example // number
    return ratio if statically_known_true(size // ratio == number) else None


def is_never_negative(argument: Any) -> bool:
    """Whether a size is a constant, or a sum of products, with no negative term."""
    size = value_of(argument)
    if not isinstance(size, torch.SymInt):
        return isinstance(size, int) and size >= 0
    return bool(size.node.expr.is_nonnegative) and "-" not in str(size.node.expr)


def is_promotion(node: Node) -> bool:
    """Whether the exporter inserted this node to give an operand the dtype of its operator."""
    if not node.name.startswith(("convert_element_type_default", "scalar_tensor_default")):
        return False
    # The same kind of cast rounds a widened reduction back, and that one is part of the model.
    source = node.all_input_nodes[0] if node.all_input_nodes else None
    widened = source.all_input_nodes[0] if source is not None and source.all_input_nodes else None
    return not (
        source is not None
        and widened is not None
        and widened.name.startswith("convert_element_type_default")
        and not is_pointwise(source.target)
        and widened.all_input_nodes[0].meta["val"].dtype == node.meta["val"].dtype
    )


def is_weight(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith(WEIGHT_PREFIXES)


def origin(node: Node) -> tuple[str, str]:
    """The name and the operator of the captured node that a decomposed one came from."""
    found, sources = (node.name, str(node.target)), node.meta.get("from_node")
    while sources:
        if sources[0].target.startswith("aten."):
            found = sources[0].name, sources[0].target
        sources = sources[0].from_node
    return found


def _exporters_variable(name: str, kind: Any) -> Any:
    """From the exporter's function that has called a table's entry, with only the arguments."""
    code, frame = _core._handle_call_function_node_with_lowering.__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None or not isinstance(frame.f_locals.get(name), kind):
        raise unsupported(f"the `{name}` that the exporter is translating")
    return frame.f_locals[name]


def node_in_translation() -> Node:
    return _exporters_variable("node", Node)


def is_translating_a_branch() -> bool:
    return isinstance(_exporters_variable("graph_like", ir.Graph | ir.Function), ir.Function)


def user_outputs(program: torch.export.ExportedProgram) -> list[Any]:
    returned: Any = program.graph.output_node().args[0]
    specs = zip(program.graph_signature.output_specs, returned, strict=True)
    return [
        node for spec, node in specs if spec.kind.name == "USER_OUTPUT" and isinstance(node, Node)
    ]


def user_inputs(program: torch.export.ExportedProgram) -> list[Node]:
    """One for each leaf of a call."""
    specs = zip(program.graph_signature.input_specs, _placeholders(program), strict=True)
    return [node for spec, node in specs if spec.kind.name == "USER_INPUT"]


def onnx_inputs(program: torch.export.ExportedProgram) -> dict[int, bool]:
    """By their positions, whether the leaves that the ONNX model takes are tensors or sizes."""
    values = enumerate(map(value_of, user_inputs(program)))
    return {n: torch.is_tensor(x) for n, x in values if isinstance(x, torch.Tensor | torch.SymInt)}


def default_names(program: torch.export.ExportedProgram) -> list[dict[int, str]]:
    """By the position of an ONNX input and of an output, a name that is better than torch's."""
    inputs, outputs = caches.interface(program)
    specs = [
        each for each in program.graph_signature.output_specs if each.kind.name == "USER_OUTPUT"
    ]
    returned = [n for n, spec in enumerate(specs) if not hasattr(spec.arg, "value")]
    return [
        {position: found[leaf] for position, leaf in enumerate(leaves) if leaf in found}
        for found, leaves in ((inputs, onnx_inputs(program)), (outputs, returned))
    ]


def _placeholders(program: torch.export.ExportedProgram) -> list[Node]:
    return list(program.graph.find_nodes(op="placeholder"))


def arguments(
    program: torch.export.ExportedProgram, leaves: Sequence[Any], weights: Mapping[str, Any]
) -> list[Any]:
    """Those of the program's graph."""
    given = iter(leaves)
    return [
        next(given) if spec.kind.name == "USER_INPUT" else weights[str(spec.target)]
        for spec in program.graph_signature.input_specs
    ]


def operators(program: torch.export.ExportedProgram) -> list[Node]:
    """The nodes that compute tensors."""
    graphs: Any = (each.graph for each in program.graph_module.modules())
    calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    return [node for node in calls if torch.is_tensor(value_of(node))]


def symbolic_sizes(leaves: Iterable[Any]) -> dict[Axis, torch.SymInt]:
    found: dict[Axis, torch.SymInt] = {}
    for position, value in enumerate(leaves):
        sizes = enumerate(getattr(value, "shape", [value]))
        found |= {(position, a): size for a, size in sizes if isinstance(size, torch.SymInt)}
    return found


def dynamic_sizes(program: torch.export.ExportedProgram) -> dict[Axis, torch.SymInt]:
    return symbolic_sizes(map(value_of, user_inputs(program)))


@required()
def axis_symbols(program: torch.export.ExportedProgram) -> dict[Axis, str]:
    """The symbol that each dynamic axis began with, before torch tied it to others."""
    return {axis: str(size.node._expr) for axis, size in dynamic_sizes(program).items()}


def shape_environment(program: torch.export.ExportedProgram) -> Any:
    return next((size.node.shape_env for size in dynamic_sizes(program).values()), None)


@contextlib.contextmanager
def forgetting_expressions(program: torch.export.ExportedProgram) -> Iterator[None]:
    """A newer torch remembers each size with its replacements put in, until this counter moves."""

    def forget() -> None:
        if hasattr(environment := shape_environment(program), "_replacements_version_counter"):
            environment._replacements_version_counter += 1

    forget()
    try:
        yield
    finally:
        forget()


@required()
def forget_pending_symbols(program: torch.export.ExportedProgram) -> None:
    """Type promotion leaves one for each size that it reads, and a second decomposition fails."""
    modes = {getattr(value_of(node), "fake_mode", None) for node in program.graph.nodes}
    for environment in (mode.shape_env for mode in modes if mode and mode.shape_env):
        environment.pending_fresh_unbacked_symbols.clear()


def axis_ranges(program: torch.export.ExportedProgram) -> dict[tuple[int, int], Any]:
    """By the position of an input and by its axis, the `min` and `max` of a dynamic size."""
    return {
        axis: types.SimpleNamespace(min=max(ends.lower, 1), max=ends.upper)
        for axis, size in dynamic_sizes(program).items()
        if (ends := program.range_constraints.get(size.node.expr))
    }


def specialized_sizes(program: torch.export.ExportedProgram) -> dict[str, int]:
    """The symbols that torch has fixed at one size, but left in the shapes."""
    ranges = program.range_constraints.items()
    return {str(symbol): int(ends.lower) for symbol, ends in ranges if ends.lower == ends.upper}
