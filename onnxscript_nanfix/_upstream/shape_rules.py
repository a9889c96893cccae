"""Corrections to the shapes that torch works out for dynamic tensors while it exports."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from onnxscript_nanfix._upstream.programs import packet_name
from onnxscript_nanfix._upstream.versions import required


def size_in_example(size: Any) -> int | None:
    """None for a size that depends on the data."""
    return size if isinstance(size, int) else size.node.hint


def _squeezed(x: Any, dim: int | Sequence[int]) -> Any:
    dims = {each % max(x.ndim, 1) for each in ([dim] if isinstance(dim, int) else dim)}
    kept = [a for a in range(x.ndim) if a not in dims or size_in_example(x.shape[a]) != 1]
    return x.as_strided([x.shape[a] for a in kept], [x.stride(a) for a in kept])


@contextlib.contextmanager
def true_ranks(*, squeeze: bool) -> Iterator[None]:
    """Every later operator is decomposed and translated for the rank that torch has recorded.

    Its rule for `nll_loss` takes the reduction for another argument, and so always gives a scalar.
    Its rule for `squeeze` keeps a dynamic axis that the example drops. The one here serves for
    shapes only, so `squeeze` must have a translation.
    """
    with required():
        import torch
        from torch._decomp import decomposition_table as rules

        aten, keeping = torch.ops.aten, torch._refs.squeeze

    def nll_loss(x: Any, y: Any, weight: Any = None, reduction: int = 1, index: Any = -100) -> Any:
        return aten.nll_loss_forward(x, y, weight, reduction, index)[0]

    corrected: dict[Any, Any] = {aten.nll_loss.default: nll_loss}
    if squeeze:
        corrected |= dict.fromkeys((aten.squeeze.dim, aten.squeeze.dims), _squeezed)
        # With no axis named, the node drops what is 1 at run time, and a batch is mostly longer.
        corrected[aten.squeeze.default] = lambda x: keeping(x, list(range(x.ndim)))
    with mock.patch.dict(rules, corrected):
        yield


def _true_result(node: Any) -> Any:
    """What a node gives that one of the faulty rules is for, or else None."""
    name, (args, _) = packet_name(node.target), _operands(node)
    if name == "squeeze" and len(args) > 1:
        return _squeezed(*args)
    is_loss = name in ("nll_loss", "nll_loss_nd", "cross_entropy_loss")
    if is_loss and args[3:4] == (0,) and not args[1].is_floating_point():
        return args[0].new_empty(args[1].shape)
    return None


def _operands(node: Any) -> Any:
    import torch

    return torch.fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))


def correct_ranks_after(operand: Any) -> None:
    """Work the shapes out again from each reader of a node whose recorded rank is wrong.

    For the table, which can't reach torch's rules, and meets the program once it is captured.
    """
    with required():
        import torch
        from torch._dispatch.python import enable_python_dispatcher
        from torch.fx.experimental import _config

        oblivious = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    changed = set()
    with oblivious, enable_python_dispatcher():
        for node in (each for each in operand.users if each.op == "call_function"):
            if (true := _true_result(node)) is not None and true.ndim != node.meta["val"].ndim:
                node.meta["val"] = true
                changed.add(node)
        for node in operand.graph.nodes if changed else ():
            if node.op == "call_function" and changed.intersection(node.all_input_nodes):
                args, kwargs = _operands(node)
                with operand.meta["val"].fake_mode, torch.no_grad():
                    true = _true_result(node)
                    node.meta["val"] = node.target(*args, **kwargs) if true is None else true
                changed.add(node)
