"""Corrections to the ranks that torch works out for dynamic tensors while it exports.

Every later operator is decomposed and translated for the rank that torch has recorded. Its rule for
`nll_loss` takes the reduction for another argument, and so always gives a scalar. Its rule for
`squeeze` keeps a dynamic axis that the example drops. The table corrects lengths in the same way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._decomp import decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._refs import squeeze as squeeze_keeping_dynamic_axes
from torch._subclasses import fake_impls
from torch.fx import Node
from torch.fx.experimental import _config
from torch.utils._pytree import tree_leaves, tree_map

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture.calls import packet_name
from onnxscript_nanfix.capture.conditions import Condition, Kind, in_variables
from onnxscript_nanfix.capture.programs import size_in_example, value_of

aten = torch.ops.aten


def dropped_axes(x: Any, dim: int | Sequence[int]) -> list[int]:
    """Those that `squeeze` drops in the example, which decides, since a graph has one rank."""
    named = {each % max(x.ndim, 1) for each in ([dim] if isinstance(dim, int) else dim)}
    return [a for a in range(x.ndim) if a in named and size_in_example(x.shape[a]) == 1]


def _squeezed(x: Any, dim: int | Sequence[int]) -> Any:
    kept = [axis for axis in range(x.ndim) if axis not in dropped_axes(x, dim)]
    return x.as_strided([x.shape[a] for a in kept], [x.stride(a) for a in kept])


def _nll_loss(x: Any, y: Any, weight: Any = None, reduction: int = 1, index: Any = -100) -> Any:
    return aten.nll_loss_forward(x, y, weight, reduction, index)[0]


def _weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    """Of a vector, torch's rule takes the norm over no axis for one over all."""
    if v.ndim != 1 or dim:
        return decompositions._weight_norm_interface(v, g, dim)
    result, norm = decompositions._weight_norm_interface(v[:, None], g.reshape(-1, 1))
    return result[:, 0], norm[:, 0]


def bincount(mode: Any, overload: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """Torch 2.11 takes the sums of weights for integers."""
    counts = fake_impls.bincount(mode, overload, x, weights, minlength)
    if weights is None:
        return counts
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    return counts.new_empty(counts.shape, dtype=dtype)


def broadcast_as_in_example(original: Any, a: Sequence[Any], b: Sequence[Any]) -> Any:
    """torch takes two dynamic axes that meet for equal, even if the example has 1 in just one."""
    for pair in zip(reversed(a), reversed(b), strict=False):
        sizes = [size_in_example(each) for each in pair]
        if sizes.count(1) == 1 and None not in sizes:
            torch._check(pair[sizes.index(1)] == 1)
    return original(a, b)


def rules(*, squeeze: bool) -> dict[Any, Callable[..., Any]]:
    """For torch's table of decompositions.

    The rule for `squeeze` serves for shapes only, so that operator must have a translation.
    """
    corrected: dict[Any, Callable[..., Any]] = {
        aten.nll_loss.default: _nll_loss,
        aten._weight_norm_interface.default: _weight_norm,
    }
    if squeeze:
        corrected |= dict.fromkeys((aten.squeeze.dim, aten.squeeze.dims), _squeezed)
        # With no axis named, the node drops what is 1 at run time, and a batch is mostly longer.
        corrected[aten.squeeze.default] = lambda x: squeeze_keeping_dynamic_axes(
            x, list(range(x.ndim))
        )
    return corrected


def is_rank_read(node: Node) -> bool:
    """Whether anything that follows depends on a value's rank."""
    return not all(
        user.op == "output"
        or (torch.Tag.pointwise in getattr(user.target, "tags", ()) and not is_rank_read(user))
        for user in node.users
    )


def is_reduced_whole(node: Node) -> bool:
    return not any(each.ndim for each in tree_leaves(value_of(node)))


def has_open_ranks(graph: torch.fx.Graph) -> bool:
    """Whether a `squeeze()` meets a dynamic axis, and so may drop more than torch has recorded."""
    squeezes = graph.find_nodes(op="call_function", target=aten.squeeze.default)
    return any(not isinstance(size, int) for each in squeezes for size in value_of(each).shape)


def of_squeezes(program: torch.export.ExportedProgram) -> Iterator[Condition]:
    """The rules above settle which axes a `squeeze` drops, with no guard."""
    graphs: Any = (each.graph for each in program.graph_module.modules())
    for node in (node for graph in graphs for node in graph.nodes):
        if packet_name(node.target) not in ("squeeze", "squeeze_", "squeeze_copy"):
            continue
        x, dim = value_of(node.args[0]), (*node.args[1:], node.kwargs.get("dim"))[0]
        if not x.ndim or (dim is None and not is_rank_read(node)):
            continue
        named: Any = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        for size in (x.shape[axis] for axis in named if not isinstance(x.shape[axis], int)):
            relation = sympy.Eq if dim is not None and size_in_example(size) == 1 else sympy.Ne
            source = _upstream.source_line(node.meta.get("stack_trace"))
            yield Condition(relation(in_variables(size.node.expr), 1), source, Kind.ROUTE)


def _true_result(node: Node) -> Any:
    """What a node gives that one of the faulty rules is for, or else None."""
    name, args = packet_name(node.target), tuple(map(value_of, node.args))
    if name == "squeeze" and len(args) > 1:
        return _squeezed(*args)
    is_loss = name in ("nll_loss", "nll_loss_nd", "cross_entropy_loss")
    if is_loss and args[3:4] == (0,) and not args[1].is_floating_point():
        return args[0].new_empty(args[1].shape)
    return None


@contextlib.contextmanager
def _as_in_the_capture() -> Iterator[None]:
    oblivious = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with oblivious, enable_python_dispatcher():
        yield


def _record(start: Node, result: Any) -> None:
    """Give a node this result, and work out again those that follow from it."""
    start.meta["val"], changed, fake_mode = result, {start}, detect_fake_mode(result)
    assert fake_mode is not None
    for node in start.graph.nodes:
        if node.op == "call_function" and changed.intersection(node.all_input_nodes):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
            with fake_mode, torch.no_grad():
                true = _true_result(node)
                node.meta["val"] = node.target(*args, **kwargs) if true is None else true
            changed.add(node)


def correct_from(start: Node) -> None:
    """If a node's recorded rank is wrong, work out again its shape and those that follow from it.

    For the table, which can't reach torch's rules, and meets the program once it is captured.
    """
    with _as_in_the_capture():
        true = _true_result(start)
        if true is not None and true.ndim != start.meta["val"].ndim:
            _record(start, true)


def resize_from(start: Node, lengths: Sequence[Any]) -> None:
    """Record these lengths for the last axes of a node's results, and what follows from that."""

    def resized(x: Any) -> Any:
        return x.new_empty([*x.shape[: -len(lengths)], *lengths])

    with _as_in_the_capture():
        _record(start, tree_map(resized, start.meta["val"]))
