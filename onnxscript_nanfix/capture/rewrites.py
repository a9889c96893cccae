"""Rewrites of the decomposed FX graph, for whatever depends on a node's neighbours or origin.

After them each translation needs only its arguments. The graph stays one that eager can run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export.graph_signature import TensorArgument
from torch.fx import Node
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from onnxscript_nanfix.capture import ranks
from onnxscript_nanfix.capture.calls import argument_names, named_arguments, packet_name
from onnxscript_nanfix.capture.conditions import in_variables
from onnxscript_nanfix.capture.programs import is_promotion, origin, size_in_example, value_of

aten = torch.ops.aten
_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float32}


def _insert(reader: Node, target: Any, *args: Any, value: Any) -> Node:
    """A new node before its reader, from the same line of the user's code."""
    with reader.graph.inserting_before(reader):
        node = reader.graph.call_function(target, args)
    node.meta.update(reader.meta, val=value)
    return node


def operand_behind_margin(node: Node) -> int | None:
    """In torch's decomposition of `multi_margin_loss`, which operand counts only above the margin.

    Eager's kernel passes over a margin that is not positive. So a NaN margin adds nothing, and nor
    does the infinite weight of a margin of 0. The margin is the node's first operand.
    """
    if "multi_margin_loss" not in f"{node.meta.get('torch_fn')} {origin(node)[1]}":
        return None
    if packet_name(node.target) in ("clamp", "clamp_min"):
        return 0
    return 1 if packet_name(node.target) == "mul" and node.args[0] is not node.args[1] else None


def _pass_over_margins(node: Node) -> None:
    if (position := operand_behind_margin(node)) is not None:
        margin, like = node.args[0], node.meta["val"]
        flags = like.new_empty(like.shape, dtype=torch.bool)
        counts = _insert(node, aten.gt.Scalar, margin, 0, value=flags)
        kept = _insert(node, aten.where.ScalarOther, counts, node.args[position], 0.0, value=like)
        node.update_arg(position, kept)


def rounded_factor(node: Node) -> Node | None:
    """The exporter's cast of a scalar factor or divisor to 16 bits. Eager takes it as it is."""
    factor, result = node.args[1], value_of(node)
    is_half = result.dtype in (torch.float16, torch.bfloat16)
    is_plain = node.kwargs.get("rounding_mode") is None
    if (
        is_half
        and is_plain
        and isinstance(factor, Node)
        and is_promotion(factor)
        and not value_of(factor).ndim
    ):
        return factor
    return None


def _keep_factor_unrounded(node: Node) -> None:
    if (cast := rounded_factor(node)) is None:
        return
    given = value_of(cast.args[0])
    # Between two 0-d tensors, the wider one would decide the dtype.
    if value_of(node.args[0]).ndim or not (torch.is_tensor(given) and given.is_floating_point()):
        node.update_arg(1, cast.args[0])
        if not cast.users:
            node.graph.erase_node(cast)


def _widen_einsum(node: Node) -> None:
    """Narrow integers become int64 where eager sums one operand alone."""

    def widened(operand: Node) -> Node:
        x, dtype = value_of(operand), value_of(node).dtype
        if x.dtype == dtype or dtype != torch.int64:
            return operand
        wide = x.new_empty(x.shape, dtype=dtype)
        return _insert(
            node, torch.ops.prims.convert_element_type.default, operand, dtype, value=wide
        )

    node.update_arg(1, torch.fx.node.map_arg(node.args[1], widened))


def split_axis(node: Node) -> int:
    dim: Any = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim", 0)
    return int(dim)


def is_plain_split(node: Node) -> bool:
    """Whether a split's own arguments tell how many pieces there are, and none is empty."""
    x, size = map(value_of, node.args[:2])
    length = x.shape[split_axis(node)]
    return isinstance(length, int) and length > 0 and isinstance(size, int)


def _slice_pieces(node: Node) -> None:
    """A slice for each piece that is read, since the example has decided their number."""
    if is_plain_split(node):
        return
    x, size = node.args[:2]

    def bound(piece: Node, count: int) -> Any:
        value = value_of(size) * count
        if isinstance(size, Node) and count:
            return _insert(piece, operator.mul, size, count, value=value)
        return int(value)

    for piece in list(node.users):
        index: Any = piece.args[1]
        piece.args = x, split_axis(node), bound(piece, index), bound(piece, index + 1)
        piece.target = aten.slice.Tensor
    node.graph.erase_node(node)


def _bound_expanded_sizes(node: Node) -> None:
    """torch takes `x[1:]` to have n - 1 rows. Its `expand` takes a -1, and ONNX's doesn't."""

    def bounded(size: Any) -> Any:
        value = value_of(size)
        if isinstance(value, torch.SymInt) and value.node.expr.as_coeff_Add()[0] < 0:
            return _insert(node, torch.sym_max, size, 0, value=value)
        return size

    if node.target == aten.expand.default:
        sizes: Any = node.args[1]
        node.update_arg(1, list(map(bounded, sizes)))


def _multiply_in_pairs(node: Node) -> None:
    """In a subgraph, torch gives one `mul` all the factors of `numel()`, and only two are read."""
    while len(node.args) > 2:
        a, b, *rest = node.args
        node.args = _insert(node, operator.mul, a, b, value=value_of(a) * value_of(b)), *rest


def _least(size: Any) -> Any:
    """Of a whole number that follows from the lengths of the inputs. None for anything else."""
    if not isinstance(size, torch.SymInt):
        return size if isinstance(size, int) else None
    if size_in_example(size) is None:
        return None
    expression = in_variables(size.node.expr)
    ends = dict.fromkeys(expression.free_symbols, ValueRanges(0, int_oo))
    return int(low) if (low := bound_sympy(expression, ends).lower) > -(2**31) else None


def _divide_plainly(node: Node) -> None:
    """`//=` stands for a division of what is never negative, which shape inference can follow.

    A dividend that is at times a little below 0, as `n - 3` is, is lifted first.
    """
    (a, b), result = node.args, value_of(node)
    low, divisor = _least(value_of(a)), _least(value_of(b))
    if low is None or divisor is None or divisor < 0:
        return
    if low >= 0:
        node.target = operator.ifloordiv
    elif low == -1 and isinstance(b, int) and b > 1:
        # ONNX Runtime's symbolic inference then has the same formula as for a convolution.
        quotient = _insert(node, operator.ifloordiv, a, b, value=result)
        below = _insert(node, torch.sym_min, a, 0, value=torch.sym_min(value_of(a), 0))
        node.target, node.args = operator.add, (quotient, below)
    elif isinstance(b, int) and b:
        steps = -(low // b)
        lifted = _insert(node, operator.add, a, steps * b, value=value_of(a) + steps * b)
        quotient = _insert(node, operator.ifloordiv, lifted, b, value=result + steps)
        node.target, node.args = operator.sub, (quotient, steps)


class LostLayout(NotImplementedError):
    """The program depends on how memory is laid out, and no longer has what would tell."""


def require_covering_windows(node: Node) -> None:
    """torch undoes a write through `unfold` with its gradient, which is 0 outside the windows."""
    if origin(node)[1].startswith(("aten.unfold_backward", "aten.istft")):
        return
    sizes: Any = node.args[1]
    dim, size, step = map(value_of, node.args[2:])
    length = value_of(sizes[dim]) if sizes else size
    if size != step or not (size == 1 or (isinstance(length, int) and length % size == 0)):
        raise LostLayout(
            "it writes in place through unfold(), whose windows may not cover the axis. "
            "Write into a slice instead"
        )


def _reject_negative_indices(node: Node) -> None:
    """`index_add` and `index_copy` reject them, and decompose into what counts from the end."""
    if not origin(node)[1].startswith(("aten.index_add", "aten.index_copy")):
        return
    given: Any = node.args[1]
    *others, index = given
    like, axis = value_of(index), len(others)
    length = value_of(node.args[0]).shape[axis]
    if not isinstance(length, int):
        length = _insert(node, aten.sym_size.int, node.args[0], axis, value=length)
    flags = _insert(
        node, aten.lt.Scalar, index, 0, value=like.new_empty(like.shape, dtype=torch.bool)
    )
    node.update_arg(
        1, [*others, _insert(node, aten.masked_fill.Scalar, index, flags, length, value=like)]
    )


def _memory_order(x: torch.Tensor) -> list[int] | None:
    """The permutation of its axes that is contiguous, if there is one."""
    order = sorted(range(x.ndim), key=lambda axis: -(size_in_example(x.stride(axis)) or 0))
    for axes in (list(range(x.ndim)), order):
        step: Any = 1
        for axis in reversed(axes):
            length, stride = x.shape[axis], x.stride(axis)
            if size_in_example(length) != 1 and size_in_example(stride) != size_in_example(step):
                break
            step = step * length
        else:
            return axes
    return None


def _stride_over_memory(node: Node) -> None:
    """Its translation counts the elements of its operand in order, and eager those in memory."""
    given = named_arguments(node.target, node.args, node.kwargs)
    base, offset = given["self"], given["storage_offset"]
    x = value_of(base)
    if _memory_order(x) == list(range(x.ndim)) and size_in_example(x.storage_offset()) in (0, None):
        return
    while getattr(base.target, "is_view", False) and base.target != aten.as_strided.default:
        base = base.args[0]
    whole, start = value_of(base), x.storage_offset() if offset is None else offset
    order = _memory_order(whole)
    if order is None or isinstance(start, torch.SymInt) or size_in_example(whole.storage_offset()):
        if offset is None and _memory_order(x) == list(range(x.ndim)):
            return
        raise LostLayout(
            "as_strided() reads the memory of a view whose layout a file doesn't have. "
            "Call .contiguous() first, and give the strides of that"
        )
    ordered = _insert(node, aten.permute.default, base, order, value=whole.permute(order))
    node.args, node.kwargs = (ordered, given["size"], given["stride"], start), {}


def _name_dropped_axes(node: Node) -> None:
    x, dim = map(value_of, node.args)
    node.target, node.args = aten.squeeze.dims, (node.args[0], ranks.dropped_axes(x, dim))


def _name_default_dtype(node: Node) -> None:
    """The translation of a factory takes a missing dtype for float32, whatever the default is."""
    dtype = getattr(value_of(node), "dtype", None)
    is_factory = not any(torch.is_tensor(value_of(each)) for each in node.all_input_nodes)
    takes_dtype = "dtype" in argument_names(node.target)[len(node.args) :]
    is_other = dtype in (torch.float16, torch.bfloat16, torch.float64)
    if is_factory and takes_dtype and is_other and node.kwargs.get("dtype") is None:
        node.update_kwarg("dtype", dtype)


# By the names of the operators that they apply to.
_REWRITES: dict[Callable[[Node], None], Collection[str]] = {
    _pass_over_margins: ("clamp", "clamp_min", "mul"),
    _keep_factor_unrounded: ("mul", "multiply", "div", "divide", "true_divide"),
    _widen_einsum: ("einsum",),
    _slice_pieces: ("split", "unsafe_split"),
    _name_dropped_axes: ("squeeze",),
    _reject_negative_indices: ("index_put",),
    require_covering_windows: ("unfold_backward",),
}


def _name_returned_nodes(program: torch.export.ExportedProgram) -> None:
    """Type promotion casts a widened result back, but leaves the signature at the wide one."""
    returned: Any = program.graph.output_node().args[0]
    for spec, node in zip(program.graph_signature.output_specs, returned, strict=True):
        if isinstance(node, Node):
            spec.arg.name = node.name


def _return_numbers_as_tensors(program: torch.export.ExportedProgram) -> None:
    output = program.graph.output_node()
    returned: Any = list(output.args[0])
    for position, spec in enumerate(program.graph_signature.output_specs):
        if dtype := _DTYPES.get(type(number := returned[position])):
            value = torch.empty((), dtype=dtype, device="meta")
            node = returned[position] = _insert(
                output, aten.scalar_tensor.default, number, value=value
            )
            node.update_kwarg("dtype", dtype)
            spec.arg = TensorArgument(node.name)
    output.args = (tuple(returned),)


def rewrite(program: torch.export.ExportedProgram, overloads: Collection[Any]) -> None:
    """In place. `overloads` are those that we translate: any other gets its node as it is."""
    _return_numbers_as_tensors(program)
    for module in program.graph_module.modules():
        assert isinstance(module, torch.fx.GraphModule)
        for node in [each for each in module.graph.nodes if each.op == "call_function"]:
            _name_default_dtype(node)
            _bound_expanded_sizes(node)
            if node.target is operator.mul:
                _multiply_in_pairs(node)
            if node.target is operator.floordiv and operator.ifloordiv in overloads:
                _divide_plainly(node)
            if node.target == aten.as_strided.default:
                _stride_over_memory(node)
            for function, names in _REWRITES.items():
                if packet_name(node.target) in names and node.target in overloads:
                    function(node)
        module.recompile()
    _name_returned_nodes(program)
