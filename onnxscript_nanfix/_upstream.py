"""Every use of a private torch or onnxscript name, and nothing else.

Imports stand inside the functions, so that the parts of the package that need no torch load none.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import importlib.metadata
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir
    import torch

SUPPORTED = {"torch": ">=2.11,<3", "onnxscript": ">=0.7.2,<0.8"}

# How torch.export names the inputs that hold parameters, buffers and constants.
_WEIGHT_PREFIXES = ("p_", "b_", "c_")


class UnsupportedVersionError(ImportError):
    """The installed torch or onnxscript lacks something that this package relies on."""


def _installed(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


@contextlib.contextmanager
def required() -> Iterator[None]:
    """Turn a missing upstream name into one message that gives the supported versions."""
    try:
        yield
    except UnsupportedVersionError:
        raise
    except (ImportError, AttributeError) as error:
        supported = " and ".join(name + versions for name, versions in SUPPORTED.items())
        installed = " and ".join(map(_installed, SUPPORTED))
        raise UnsupportedVersionError(
            f"onnxscript_nanfix supports {supported}, but found {installed}, "
            f"where something that it relies on is missing: {error}"
        ) from error


@required()
def check_exporter() -> None:
    """Fail before an export starts, where the exporter would bury the cause in its own report."""
    from onnxscript import evaluator
    from torch.onnx._internal.exporter import _building, _ir_passes

    _ = evaluator.default, evaluator.default_as, _building.OpRecorder.eval
    _ = _ir_passes.rename_inputs, _ir_passes.rename_outputs
    stock_translation("aten::add.Tensor", 18)


def recorder_opset(recorder: Any) -> int:
    """The opset that the exporter's recorder is building."""
    return int(recorder.opset.version)


@required()
def resolve_overload(name: str) -> Any:
    """`torch.ops.aten.add.Tensor` for "aten::add.Tensor"."""
    import torch

    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@functools.cache
@required()
def stock_translation(name: str, opset: int) -> Callable[..., Any] | None:
    """The function that the stock exporter calls for real inputs, if it has one."""
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401 (fills it)
    from torch.onnx._internal.exporter._torchlib import _torchlib_registry

    # torch has a registry of its own, which goes before onnxscript's.
    target = resolve_overload(name)
    own = [
        entry
        for entry in _torchlib_registry.get_torchlib_ops()
        if entry.fx_target == target and not entry.is_complex and entry.opset_introduced <= opset
    ]
    if own:
        return max(own, key=lambda entry: entry.opset_introduced).onnx_function
    registry = registration.default_registry
    return next(iter(registry[name].overloads), None) if name in registry else None


def fx_node(value: ir.Value) -> torch.fx.Node | None:
    """The node of the exported program that an argument of a translation came from."""
    producer = value.producer()
    return (value if producer is None else producer).meta.get("node")


def is_model_input(value: ir.Value) -> bool:
    """Whether a value is, while tracing, an input of the model and none of its weights."""
    # Weights are graph inputs too at this stage.
    return (
        value.is_graph_input()
        and value.graph is not None
        and value.graph.name == "main_graph"
        and not str(value.name).startswith(_WEIGHT_PREFIXES)
    )


def _traced_shape(value: ir.Value) -> Sequence[Any]:
    return getattr(node.meta.get("val") if (node := fx_node(value)) else None, "shape", ())


def shared_axis_names(model: ir.Model) -> set[str]:
    """The names that the user gave to several axes which torch doesn't take for equal."""
    symbols = collections.defaultdict(set)
    for value in model.graph.inputs:
        for size, symbol in zip(value.shape or (), _traced_shape(value), strict=False):
            symbols[str(size)].add(str(symbol))
    return {name for name, found in symbols.items() if len(found) > 1}


def fix_specialized_axes(program: torch.onnx.ONNXProgram) -> None:
    """Declare the size of an input's axis that torch has specialized, but left a symbol for."""
    assert program.exported_program is not None
    ranges = program.exported_program.range_constraints.items()
    fixed = {str(symbol): int(ends.lower) for symbol, ends in ranges if ends.lower == ends.upper}
    for value in program.model.graph.inputs:
        for axis, symbol in enumerate(map(str, _traced_shape(value))):
            if symbol in fixed and value.shape is not None:
                value.shape = value.shape.copy()
                value.shape[axis] = fixed[symbol]


def take_back_input_names(model: ir.Model) -> list[str]:
    """Undo the exporter's `input_names`, and return them."""
    key = "pkg.torch.onnx.original_node_name"
    renamed = [value for value in model.graph.inputs if key in value.metadata_props]
    names = [str(value.name) for value in renamed]
    for value in renamed:
        value.name = value.metadata_props.pop(key)
    return names


@required()
def rename(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    from torch.onnx._internal.exporter import _ir_passes

    _ir_passes.rename_inputs(model, inputs)
    _ir_passes.rename_outputs(model, outputs)


@required()
def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    from torch.onnx._internal.exporter import _core

    return _core.torch_dtype_to_onnx_dtype(dtype)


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


def parse_fx_node(text: str | None) -> tuple[str, str] | None:
    """The name and the operator, such as "aten.add.Tensor", in a printed node of a program."""
    match = re.match(r"%(\w+) .*?target=(?:torch\.ops\.)?([\w.]+)", text or "")
    return (match[1], match[2]) if match else None


def recorded_fx_node(node: ir.Node) -> tuple[str, str] | None:
    return parse_fx_node(node.metadata_props.get("pkg.torch.onnx.fx_node"))


def lost_output_dtypes(program: torch.onnx.ONNXProgram) -> dict[int, ir.DataType]:
    """By position, the outputs that lose their cast when a 16-bit reduction comes last."""
    assert program.exported_program is not None
    returned: Any = program.exported_program.graph.output_node().args[0]
    specs = program.exported_program.graph_signature.output_specs
    # The signature still names the node before the cast, where the graph returns the cast.
    dtypes = {
        spec.arg.name: onnx_dtype(node.meta["val"].dtype)
        for spec, node in zip(specs, returned, strict=True)
        if hasattr(node, "meta") and node.name != spec.arg.name
    }
    sources = enumerate(map(fx_node, program.model.graph.outputs))
    return {i: dtypes[node.name] for i, node in sources if node and node.name in dtypes}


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
    return node.op == "placeholder" and node.name.startswith(_WEIGHT_PREFIXES)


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


def source_line(node: ir.Node) -> str | None:
    """The file and line of the innermost frame that the exporter recorded."""
    trace = node.metadata_props.get("pkg.torch.onnx.stack_trace", "")
    frames = re.findall(r'^\s*File "(.+)", line (\d+)', trace, re.MULTILINE)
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


def capture(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    """The exporter's first step."""
    with required():
        from torch.onnx._internal.exporter import _capture_strategies, _dynamic_shapes, _flags

        strategy = _flags.set_onnx_exporting_flag(
            _capture_strategies.TorchExportNonStrictStrategy()
        )
        shapes, _ = _dynamic_shapes.convert_str_to_export_dim(dynamic_shapes)
    result = strategy(model, args, kwargs, shapes)
    if result.exported_program is None:
        raise result.exception or RuntimeError("torch.export gave no program")
    return result.exported_program


def decompose(
    program: torch.export.ExportedProgram, table: Mapping[Any, Any], opset: int
) -> torch.export.ExportedProgram:
    """The exporter's second step."""
    with required():
        from torch.onnx._internal.exporter import _core, _flags, _registration

        registry = _registration.ONNXRegistry.from_torchlib(opset)
        prepare = _flags.set_onnx_exporting_flag(_core._prepare_exported_program_for_export)
    for overload, translation in table.items():
        registry.register_op(overload, translation)
    return prepare(program, registry=registry)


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
