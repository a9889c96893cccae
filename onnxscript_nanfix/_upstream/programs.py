"""torch's operators and exported programs."""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxscript_nanfix._upstream.versions import required

if TYPE_CHECKING:
    import onnx_ir as ir
    import torch

# How torch.export names the inputs that hold parameters, buffers and constants.
WEIGHT_PREFIXES = ("p_", "b_", "c_")


@required()
def resolve_overload(name: str) -> Any:
    """`torch.ops.aten.add.Tensor` for "aten::add.Tensor", and `math.ceil` for "math::ceil".

    None for an operator of another library that is not loaded.
    """
    import torch

    namespace, _, rest = name.partition("::")
    if namespace in ("operator", "math", "builtins", "torch"):
        return getattr(importlib.import_module(namespace), rest)
    packet, _, overload = rest.partition(".")
    if namespace not in ("aten", "prims") and not hasattr(getattr(torch.ops, namespace), packet):
        return None
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _is_complex(node: Any) -> bool:
    return getattr(
        getattr(getattr(node, "meta", {}).get("val"), "dtype", None), "is_complex", False
    )


def complex_part_dtype(node: torch.fx.Node) -> ir.DataType | None:
    """The real dtype of a node's complex result, or else of its first complex operand."""
    found = next(filter(_is_complex, (node, *node.all_input_nodes)), None)
    return None if found is None else onnx_dtype(found.meta["val"].dtype.to_real())


def map_complex(function: Callable[[Any], Any], node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
    """A translation's arguments, with a function applied to the complex tensors among them."""

    def visit(source: Any, given: Any) -> Any:
        if isinstance(source, list | tuple):
            return list(map(visit, source, given))
        return function(given) if _is_complex(source) else given

    return visit(node.args, args), {
        key: visit(node.kwargs[key], each) for key, each in kwargs.items()
    }


@required()
def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    from torch.onnx._internal.exporter import _core

    return _core.torch_dtype_to_onnx_dtype(dtype)


def parse_fx_node(text: str | None) -> tuple[str, str] | None:
    """The name and the operator, such as "aten.add.Tensor", in a printed node of a program."""
    match = re.match(r"%(\w+) .*?target=(?:torch\.ops\.)?([\w.]+)", text or "")
    return (match[1], match[2]) if match else None


def is_promotion(node: torch.fx.Node) -> bool:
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


def is_weight(node: torch.fx.Node) -> bool:
    return node.op == "placeholder" and node.name.startswith(WEIGHT_PREFIXES)


def packet_name(target: Any) -> str:
    """Such as "add" for aten.add.Tensor."""
    return str(getattr(target, "overloadpacket", "")).rpartition(".")[2]


def named_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    formals = target._schema.arguments
    given = dict(zip((each.name for each in formals), args, strict=False))
    return {each.name: each.default_value for each in formals} | given | dict(kwargs)


@required()
def axis_specs(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> dict[int, Any]:
    """By the id of each tensor among the arguments, its part of `dynamic_shapes`."""
    from torch.export import dynamic_shapes as module

    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    found: dict[int, Any] = {}
    combined = module._combine_args(model, args, kwargs)
    if not isinstance(dynamic_shapes, dict):
        combined = type(dynamic_shapes)(combined.values())
    module._tree_map_with_path(
        lambda _, x, spec: found.update({id(x): spec}), combined, dynamic_shapes, tree_name="inputs"
    )
    return found


def axis_ranges(program: torch.export.ExportedProgram) -> dict[tuple[int, int], Any]:
    """By the position of an input and by its axis, the `min` and `max` of a dynamic size."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = (each for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT")
    found = {}
    for position, spec in enumerate(specs):
        for axis, size in enumerate(getattr(nodes[spec.arg.name].meta.get("val"), "shape", ())):
            if not isinstance(size, int) and (
                ends := program.range_constraints.get(size.node.expr)
            ):
                found[position, axis] = types.SimpleNamespace(
                    min=max(ends.lower, 1), max=ends.upper
                )
    return found


def source_line(stack_trace: str | None) -> str | None:
    """The file and line of the innermost frame that is not torch's own."""
    frames = re.findall(r'^\s*File "(.+)", line (\d+)', stack_trace or "", re.MULTILINE)
    own = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]|<eval_with_key>", frame[0])]
    return ":".join((own or frames)[-1]) if frames else None


def is_pointwise(target: Any) -> bool:
    import torch

    untagged = ("log_sigmoid", "floor_divide", "heaviside", "scalar_tensor", "convert_element_type")
    return torch.Tag.pointwise in getattr(target, "tags", ()) or packet_name(target) in untagged


def mutates(target: Any) -> bool:
    return hasattr(target, "_schema") and (
        # These two write their running statistics without saying so.
        target._schema.is_mutable
        or target._schema.name in ("aten::batch_norm", "aten::instance_norm")
    )


def origin(node: torch.fx.Node) -> tuple[str, str]:
    """The name and the operator of the captured node that a decomposed one came from."""
    found, sources = (node.name, str(node.target)), node.meta.get("from_node")
    while sources:
        if sources[0].target.startswith("aten."):
            found = sources[0].name, sources[0].target
        sources = sources[0].from_node
    return found


@contextlib.contextmanager
def restoring_attributes(module: torch.nn.Module) -> Iterator[None]:
    """Undo assignments to a module's own attributes and buffers."""
    saved = [(current, dict(current)) for current in (vars(module), module._buffers)]
    try:
        yield
    finally:
        for current, before in saved:
            current.clear()
            current.update(before)


@required()
def intercepting(call: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which each aten operator goes to `call(operator, args, kwargs)`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {})

    return Mode()


@required()
def pytree() -> Any:
    from torch.utils import _pytree

    return _pytree
