"""Whether two captures that agree on a few values can be trusted to agree on all."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from onnxscript_nanfix.capture.calls import packet_name, pytree
from onnxscript_nanfix.capture.inputs import has_values
from onnxscript_nanfix.capture.programs import value_of

# Two analytic functions that differ anywhere differ almost everywhere, so a draw shows it. That is
# not so after a comparison, a bound or a rounding, nor after a write, whose readers no edge shows.
_SMOOTH = frozenset(
    """alias clone contiguous detach to type_as view view_as reshape flatten unflatten
    squeeze unsqueeze expand expand_as repeat t transpose permute select slice narrow split
    split_with_sizes chunk unbind cat stack flip roll pad tril triu embedding masked_fill where
    add sub rsub mul div neg pow square sqrt rsqrt exp sin cos tanh sigmoid silu gelu
    sum mean cumsum softmax log_softmax layer_norm rms_norm group_norm batch_norm dropout
    mm bmm matmul einsum linear conv1d conv2d conv3d scaled_dot_product_attention""".split()
)
_BLIND_TO_VALUES = frozenset(
    """sym_size sym_numel sym_stride _assert_tensor_metadata
    zeros_like ones_like full_like new_zeros new_ones new_full""".split()
)


def trials_can_tell(a: ExportedProgram, b: ExportedProgram) -> bool:
    return _are_the_same(a, b) or (_is_smooth(a) and _is_smooth(b))


def _code(program: ExportedProgram) -> list[str]:
    return [each.code for each in program.graph_module.modules() if isinstance(each, GraphModule)]


def _are_the_same(a: ExportedProgram, b: ExportedProgram) -> bool:
    if _code(a) != _code(b) or a.constants.keys() != b.constants.keys():
        return False
    return all(_are_equal(a.constants[name], b.constants[name]) for name in a.constants)


def _are_equal(x: Any, y: Any) -> bool:
    are_readable = all(torch.is_tensor(each) and has_values(each) for each in (x, y))
    return x is y or (are_readable and x.dtype == y.dtype and torch.equal(x, y))


def _dtypes(node: Node) -> list[torch.dtype]:
    return [each.dtype for each in pytree.tree_leaves(value_of(node)) if torch.is_tensor(each)]


def _is_smooth(program: ExportedProgram) -> bool:
    """In the values of its tensor inputs. What comes of sizes and weights alone may be anything."""
    names = program.graph_signature.user_inputs
    varying = {node for node in program.graph.nodes if node.name in names and _dtypes(node)}
    for node in program.graph.nodes:
        read = [
            dtype for each in node.all_input_nodes if each in varying for dtype in _dtypes(each)
        ]
        if node.op != "call_function" or not read or packet_name(node.target) in _BLIND_TO_VALUES:
            continue
        is_listed = node.target is operator.getitem or packet_name(node.target) in _SMOOTH
        if not (is_listed and _keeps_detail(node, read)):
            return False
        varying.add(node)
    return True


def _keeps_detail(node: Node, read: list[torch.dtype]) -> bool:
    """Not if it selects by a mask of the caller's, or rounds."""
    written = _dtypes(node)
    if torch.bool in (*read, *written) or node.kwargs.get("rounding_mode"):
        return False
    reads_floats = any(each.is_floating_point for each in read)
    return not reads_floats or all(each.is_floating_point for each in written)
