"""What a translation can't tell from its arguments: which of them are complex.

The exporter hands a complex tensor over as a real one with a last axis of 2.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclasses.dataclass(frozen=True)
class ComplexCall:
    """A call of an operator with a complex operand or result."""

    # Such as "add", and the names in its schema.
    name: str
    argument_names: list[str]
    # Of each of the two parts.
    dtype: ir.DataType
    gives_complex: bool
    # Like the arguments, with True for each complex tensor.
    args: Any
    kwargs: Any
    # The translation of the same operator on real tensors.
    on_reals: Callable[..., Any] | None

    def map_complex(self, function: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
        """A translation's arguments, with a function applied to the complex tensors among them."""

        def visit(is_complex: Any, given: Any) -> Any:
            if isinstance(is_complex, list | tuple):
                return list(map(visit, is_complex, given))
            return function(given) if is_complex else given

        named = {key: visit(self.kwargs[key], each) for key, each in kwargs.items()}
        return visit(self.args, args), named


def describe(node: Any, on_reals: Callable[..., Any] | None) -> ComplexCall | None:
    """None for a node with no complex operand or result."""
    import torch

    from onnxscript_nanfix.capture import calls, programs

    def is_complex(argument: Any) -> bool:
        value = programs.value_of(argument)
        return torch.is_tensor(value) and value.is_complex()

    found = next(filter(is_complex, (node, *node.all_input_nodes)), None)
    if found is None:
        return None
    return ComplexCall(
        calls.packet_name(node.target),
        calls.argument_names(node.target),
        programs.onnx_dtype(found.meta["val"].dtype.to_real()),
        is_complex(node),
        *torch.fx.node.map_aggregate((node.args, node.kwargs), is_complex),
        on_reals=on_reals,
    )
