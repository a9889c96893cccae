"""`translation_table()`, and what only the table has to work around.

`export()` rewrites the FX graph and runs passes of its own. A table gets to do neither, so each
workaround here looks at the node that is being translated. It takes that node, the translation, and
the translation's arguments.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import Node

from onnxscript_nanfix.capture import ranks, rewrites
from onnxscript_nanfix.capture.calls import named_arguments, packet_name
from onnxscript_nanfix.capture.programs import (
    assumed_ratio,
    is_never_negative,
    is_translating_a_branch,
    is_weight,
    node_in_translation,
    onnx_dtype,
    value_of,
)
from onnxscript_nanfix.exporting import choice
from onnxscript_nanfix.formulas.basics import cast, ints, size_of
from onnxscript_nanfix.formulas.tracing import FLOAT, HALVES, INT64, immune, number_of, op, tracer
from onnxscript_nanfix.guards._tracer import GuardingTracer
from onnxscript_nanfix.ops import _binding, shapes
from onnxscript_nanfix.ops._operands import reduced_axes
from onnxscript_nanfix.passes import visibility
from onnxscript_nanfix.targets import TargetLike, get_target

_Translation = Callable[..., Any]
# By the name of an operator, from the outermost in.
_WORKAROUNDS: dict[str, list[Callable[..., Any]]] = {}
_CAST = torch.ops.prims.convert_element_type.default
_VARIES = "pkg.onnxscript_nanfix.varies"


def _around(names: str) -> Callable[[Callable[..., Any]], None]:
    def register(workaround: Callable[..., Any]) -> None:
        for name in names.split():
            _WORKAROUNDS.setdefault(name, []).append(workaround)

    return register


def _shaped(value: ir.Value, dims: Iterable[Any]) -> ir.Value:
    value.shape = ir.Shape(dims)
    return value


def _see(*op_types: str) -> None:
    """Have the costly cures of these operators applied in this translation."""
    current = tracer()
    assert isinstance(current, GuardingTracer)
    current.seen = op_types


@_around("nll_loss cross_entropy_loss squeeze")
def _true_ranks(node: Node, translate: _Translation, *args: Any, **kwargs: Any) -> Any:
    ranks.correct_from(node)
    return translate(*args, **kwargs)


@_around("squeeze")
def _dropped_axes(node: Node, translate: _Translation, x: Any, dim: Any) -> Any:
    return translate(x, ranks.dropped_axes(value_of(node.args[0]), dim))


@_around("split unsafe_split")
def _pieces(node: Node, translate: _Translation, x: Any, size: Any, dim: int = 0) -> Any:
    if rewrites.is_plain_split(node):
        return translate(x, size, dim)
    return shapes.pieces(x, dim, size, len(value_of(node)))


@_around(
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d "
    "_adaptive_avg_pool2d _adaptive_avg_pool3d"
)
def _relative_lengths(node: Node, translate: _Translation, x: Any, output_size: Any) -> Any:
    """For None, `n` or `n // 2`, torch puts the example's number, and leaves the axis dynamic."""
    shape, counts = value_of(node.args[0]).shape, list(output_size)
    ratios = {axis: assumed_ratio(shape[axis], counts[axis]) for axis in range(-len(counts), 0)}
    if not any(ratios.values()):
        return translate(x, output_size)
    given: Any = node.args[1]
    lengths = [value_of(each) for each in given]
    for axis, ratio in ratios.items():
        if ratio:
            counts[axis], lengths[axis] = op.Div(size_of(x, axis), ratio), shape[axis] // ratio
    # Later operators would trust the example's number too.
    ranks.resize_from(node, lengths)
    return translate(x, counts)


@_around("einsum")
def _wide_einsum(node: Node, translate: _Translation, equation: str, xs: Any, **kwargs: Any) -> Any:
    if value_of(node).dtype == torch.int64:
        xs = [_shaped(cast(x, INT64), x.shape) for x in xs]
    return translate(equation, xs, **kwargs)


@_around("clamp clamp_min mul")
def _margins(node: Node, translate: _Translation, *args: Any, **kwargs: Any) -> Any:
    operands = list(args)
    if (position := rewrites.operand_behind_margin(node)) is not None:
        operands[position] = _shaped(op.Where(args[0] > 0, args[position], 0), args[0].shape)
    return translate(*operands, **kwargs)


@_around("mul multiply div divide true_divide")
def _unrounded(node: Node, translate: _Translation, a: Any, b: Any, **kwargs: Any) -> Any:
    if rounding := rewrites.rounded_factor(node):
        given = rounding.args[0]
        b = _shaped(cast(b.producer().inputs[0], FLOAT), []) if isinstance(given, Node) else given
        return cast(translate(a, b, **kwargs), a.dtype)
    return translate(a, b, **kwargs)


@_around("unfold_backward")
def _covering_windows(node: Node, translate: _Translation, *args: Any, **kwargs: Any) -> Any:
    rewrites.require_covering_windows(node)
    return translate(*args, **kwargs)


def _varies(start: Node) -> bool:
    """Whether a value depends on the data in a model input, so that it can't be folded."""
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        # The input of a branch may be a weight under another name.
        is_input = node.op == "placeholder" and not (is_weight(node) or is_translating_a_branch())
        if is_input or node.meta.get(_VARIES):
            start.meta[_VARIES] = True
            return True
        name = packet_name(node.target)
        if not (name.startswith(("sym_", "new_")) or name.endswith("_like") or name == "fill"):
            sources = node.all_input_nodes[:1] if name.endswith("_as") else node.all_input_nodes
            pending += [each for each in sources if each not in seen]
            seen.update(sources)
    return False


@_around("convolution _convolution")
def _stored_weights(node: Node, translate: _Translation, *args: Any, **kwargs: Any) -> Any:
    """Their values are unknown here, and every such layer would pay for a NaN among them."""
    weights: Any = node.args[1]
    with immune("ConvTranspose", "" if _varies(weights) else "spreads"):
        return translate(*args, **kwargs)


def _may_be_folded(node: Node, args: Any, position: int) -> bool:
    """Whether an operand is 0-d, and may become a constant whose value is not known yet."""
    x, source = args[position], node.args[position]
    if not isinstance(x, ir.Value) or number_of(x) is not None:
        # The tracer protects a number, but doesn't see its product with `alpha`.
        return (
            position == 1
            and named_arguments(node.target, node.args, node.kwargs).get("alpha", 1) != 1
        )
    is_scalar = x.shape == [] and x.dtype is not None and x.dtype.is_floating_point()
    return is_scalar and isinstance(source, Node) and not _varies(source)


@_around("add sub subtract mul multiply div divide true_divide")
def _keeping_weights(node: Node, translate: _Translation, *args: Any, **kwargs: Any) -> Any:
    """torch's optimizer deletes a 0-d constant near 0 or 1, and a weight's value is unknown here.

    Its rules match no vector, so such an operand becomes one, and the node stays an ordinary one.
    """
    if kwargs.get("rounding_mode") or not value_of(node).dtype.is_floating_point:
        return translate(*args, **kwargs)
    operands, commutes = list(args), packet_name(node.target) in ("add", "mul", "multiply")
    for position in (0, 1) if commutes else (1,):
        if _may_be_folded(node, args, position):
            x = args[position]
            x = x if isinstance(x, ir.Value) else cast(x, onnx_dtype(value_of(node).dtype))
            operands[position] = _shaped(op.Unsqueeze(x, ints(0)), [1])
    result = translate(*operands, **kwargs)
    if all(new is old for new, old in zip(operands, args, strict=True)):
        return result
    result = cast(result, onnx_dtype(value_of(node).dtype))
    return result if value_of(node).ndim else op.Squeeze(result, ints(0))


@_around("abs amax amin sum prod mean cumsum cumprod mse_loss")
def _cast_back(node: Node, translate: _Translation, *args: Any, **kwargs: Any) -> Any:
    """The exporter widens a 16-bit operand, and loses the cast back if the model returns it."""
    result, readers = translate(*args, **kwargs), list(node.users)
    is_widened = getattr(node.args[0], "target", None) == _CAST
    if is_widened and len(readers) == 1 and readers[0].target == _CAST:
        dtype = onnx_dtype(value_of(readers[0]).dtype)
        return cast(result, dtype) if dtype in HALVES else result
    return result


@_around("sum mean var var_mean linalg_vector_norm cumsum mse_loss")
def _long_sums(node: Node, translate: _Translation, x: Any, *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(node.target, node.args, node.kwargs)
    axes = reduced_axes(x, given.get("dim", given.get("dims")))
    lengths = [x.shape[axis] for axis in axes]
    count = math.prod(lengths) if all(isinstance(each, int) for each in lengths) else None
    is_last = axes == [len(x.shape) - 1]
    _see(*(each for each in visibility.SUMS if visibility.is_long(each, count, is_last=is_last)))
    return translate(x, *args, **kwargs)


@_around("sum")
def _short_whole_sum(node: Node, translate: _Translation, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The exporter has widened booleans and small integers, whose sums need no care."""
    source: Any = node.args[0]
    if source.target == _CAST and x.dtype == INT64 and kwargs.get("dtype") in (None, -1, INT64):
        narrow = onnx_dtype(value_of(source.args[0]).dtype)
        if narrow.bitwidth <= 16 and not narrow.is_floating_point():
            x = x.producer().inputs[0]
    return translate(x, *args, **kwargs)


@_around("mean")
def _mean_of_squares(node: Node, translate: _Translation, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The fusions of RMS norm look for the axis -1."""
    is_square = packet_name(getattr(node.args[0], "target", None)) == "pow"
    is_last = bool(args) and not kwargs and reduced_axes(x, args[0]) == [len(x.shape) - 1]
    if is_square and is_last and isinstance(x.shape[-1], int) and 0 not in x.shape:
        return op.ReduceMean(x, ints(-1), keepdims=bool(args[1:] and args[1]))
    return translate(x, *args, **kwargs)


@_around(
    "sum nansum mean prod max min amax amin aminmax var std var_mean std_mean count_nonzero "
    "linalg_vector_norm"
)
def _of_any_rank(node: Node, translate: _Translation, x: Any, *args: Any, **kwargs: Any) -> Any:
    """These name each axis, and after `squeeze()` there may be fewer than torch has recorded."""
    if not (x.shape and ranks.is_reduced_whole(node) and ranks.has_open_ranks(node.graph)):
        return translate(x, *args, **kwargs)
    ones = [1] * (len(x.shape) - 1)
    return translate(_shaped(op.Reshape(x, ints(-1, *ones)), [None, *ones]), *args, **kwargs)


@_around("sigmoid")
def _sigmoid_tail(node: Node, translate: _Translation, x: Any) -> Any:
    def is_gated(reader: Node) -> bool:
        others = [each for each in reader.all_input_nodes if each.target != node.target]
        return packet_name(reader.target) == "mul" and bool(others)

    if not all(map(is_gated, node.users)):
        _see("Sigmoid")
    return translate(x)


@_around("tanh")
def _lone_tanh(node: Node, translate: _Translation, x: Any) -> Any:
    """A runtime fuses only the one in x * (1 + tanh(...))."""
    is_in_a_gelu = any(packet_name(reader.target) == "add" for reader in node.users)
    with immune("Tanh", "" if is_in_a_gelu else "pairs"):
        return translate(x)


def _floor_division(node: Node, translate: _Translation, a: Any, b: Any) -> Any:
    """A lone Div where it will do, since shape inference follows that."""
    if all(map(is_never_negative, node.args)):
        return cast(a, INT64) / cast(b, INT64)
    return translate(a, b)


def _with_workarounds(entry: choice.Entry) -> _Translation:
    workarounds = _WORKAROUNDS.get(packet_name(entry.overload), [])
    if entry.name == "operator::floordiv":
        workarounds = [_floor_division]

    def translate(*args: Any, **kwargs: Any) -> Any:
        node, function = node_in_translation(), entry.translation
        # A translation of the user's own may call an entry for another operator's node.
        for workaround in reversed(workarounds) if node.target == entry.overload else ():
            function = functools.partial(workaround, node, function)
        return function(*args, **kwargs)

    return translate if workarounds else entry.translation


def translation_table(
    *,
    target: TargetLike = "onnxruntime",
    exact: bool = False,
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> dict[Callable[..., Any], Callable[..., Any]]:
    """Build a new table for `torch.onnx.export(..., custom_translation_table=...)`.

    Args:
        target: The runtime whose faults are guarded against: "onnxruntime", "cuda",
            "onnxruntime-web", "webgpu", "openvino", "tvm", "tract", "portable" for all of them, a
            `Target` from `measure()`, or the path of a saved one.
        exact: Also mend the last digits and the sign of zero, which slows a real model down.
        only: Names of the fixes to use, in place of the default ones. See `fixes()`.
        exclude: Names of fixes to leave out.

    Raises:
        ValueError: For an unknown target or fix.
        ImportError: If the installed torch or onnxscript is not supported.
    """
    runtime = get_target(target)
    return {
        entry.overload: _binding.bind(
            entry.name,
            _with_workarounds(entry),
            functools.partial(GuardingTracer, target=runtime, exact=entry.exact),
        )
        for entry in choice.choose(runtime, exact, only, exclude)
    }
