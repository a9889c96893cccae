"""The rules of onnxscript's optimizer that we keep, each with the condition that makes it sound.

A rule that is not named here doesn't run, so a new one upstream can't change an answer unseen.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.rules import common

from onnxscript_nanfix import _upstream


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The contents of a value that no user can override."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _holds_the_fill(_: ir.Node, scalar: ir.Attr, dtype: ir.Attr, **__: Any) -> bool:
    """The rule converts in Python, which neither wraps an integer nor overflows as Cast does."""
    fill, to = scalar.as_tensor().numpy().item(), ir.DataType(dtype.as_int())
    return to.is_floating_point() or (to.is_integer() and to.min <= fill <= to.max)


def _fills_with_zeros(node: Any, **_: Any) -> bool:
    """The rule would match any other fill too."""
    return "value" not in node.inputs[0].producer().attributes


def _has_no_zero_beside_an_unknown(node: ir.Node, **_: Any) -> bool:
    """The unknown length becomes -1, which can't be worked out beside a 0."""
    shape = node.outputs[0].shape
    return shape is not None and (shape.is_static() or 0 not in shape.dims)


def _is_a_plain_rms_norm(node: ir.Node, x: Any, scale: Any, epsilon: Any, **_: Any) -> bool:
    """One dtype throughout, with float32 enough for its epsilon, and a scale for the last axis."""
    return (
        x.dtype == scale.dtype == node.outputs[0].dtype != ir.DataType.DOUBLE
        and epsilon.dtype == ir.DataType.FLOAT
        and None not in (x.shape, scale.shape, epsilon.shape)
        and scale.shape.dims == x.shape.dims[-1:]
        and len(epsilon.shape) <= len(x.shape)
    )


def _has_an_angle_for_each_token(_: ir.Node, x: Any, freqs: Any, **__: Any) -> bool:
    """RotaryEmbedding doesn't broadcast its angles, and has no float64 form."""
    batch, _heads, length, width = x.shape
    return (
        x.dtype != ir.DataType.DOUBLE
        and freqs.shape is not None
        and not freqs.shape.has_unknown_dim()
        and list(freqs.shape) == [batch, length, width / 2]
    )


# Sound under their own conditions.
_AS_THEY_ARE = (
    # A cast to the same dtype; an Expand, a Slice or a Transpose that moves nothing.
    common.no_op_cast_rule,
    common.no_op_expand_rule,
    common.collapse_slice_rule,
    common.collapse_slice2_rule,
    common.no_op_transpose_rule,
    # Two steps that only rearrange, where the second's shape or axes are constants.
    common.reshape_reshape_rule,
    common.transpose_transpose_rule,
    common.unsqueeze_unsqueeze_rule,
    common.squeeze_reshape_1d_rule,
    common.successive_relu_rule,
    # A scatter without a reduction over every row.
    common.no_op_dynamic_scatter_nd_rule,
    # Padding with zeros of the spatial axes alone; a bias that is all zeros.
    common.fuse_pad_into_conv_rule,
    common.remove_optional_bias_from_conv_rule,
    common.remove_optional_bias_from_conv_transpose_rule,
    common.remove_optional_bias_from_gemm_rule,
)


def simplifications() -> list[Any]:
    limited: dict[Any, Any] = {
        common.cast_constant_of_shape_rule: _holds_the_fill,
        common.cast_constant_of_shape_without_value_rule: _fills_with_zeros,
        common.materialize_reshape_shape_rule: _has_no_zero_beside_an_unknown,
    }
    return [*_AS_THEY_ARE, *(_upstream.restricted(*each) for each in limited.items())]


def opset_23_fusions() -> list[Any]:
    conditions: Any = (_is_a_plain_rms_norm, _has_an_angle_for_each_token)
    families = zip(_upstream.opset_23_fusions(), conditions, strict=True)
    return [
        _upstream.restricted(rule, condition) for rules, condition in families for rule in rules
    ]
