"""einsum, convolutions and the grouped product of a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxscript_nanfix.formulas.basics import cast, ints, size_of, sliced
from onnxscript_nanfix.formulas.tracing import INT64, Tensor, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import per_axis, rank, static_size

CONTRACTIONS = declare(
    "contractions",
    "einsum fails on unequal ellipses, conv_transpose on a large output_padding, as do experts.",
    Witness("torch.einsum('...i,...i->...', x, y)", {"x": [[1.0, 2.0]], "y": [3.0, 4.0]}),
    ulp=16,
    cases=(
        "torch.einsum('...ij,...kj->...ik', x, y[0])",
        "F.conv_transpose1d(x[:, :2].float(), y[:2, :2, :2].float(), None, 2, 1, 2, 1, 3).sign()",
        "F.conv3d(x.amax().float().round().expand(1, 2, 3, 3, 3), torch.ones(3, 2, 2, 2, 2))",
        "F.conv2d(x.amax().float().round().expand(2, 3, 3), torch.ones(3, 2, 2, 2), None, [2])",
        "F.conv1d(x.amax().float().round().expand(2, 3), torch.ones(2, 1, 2), groups=2)",
        "torch.conv_tbc(x.amax().float().round().expand(3, 1, 2), "
        "torch.ones(2, 2, 3), torch.ones(3), 1)",
        "torch._convolution(x.amax().float().round().expand(1, 2, 3), torch.ones(3, 2, 2), None, "
        "[1], [1], [1], False, [0], 1, False, False, True, True)",
    ),
)


@translates(CONTRACTIONS, "einsum")
def aten_einsum(equation: str, tensors: Sequence[Tensor], path: Any = None) -> Tensor:
    """ONNX wants each ellipsis to stand for as many axes, and to be in the output."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spans = [
        rank(x) - len(term) + 3 if "..." in term else 0
        for x, term in zip(tensors, terms, strict=True)
    ]
    operands = [
        op.Unsqueeze(x, ints(*range(term.index("."), term.index(".") + max(spans) - span)))
        if "..." in term and span < max(spans)
        else x
        for x, term, span in zip(tensors, terms, spans, strict=True)
    ]
    if arrow and "..." not in result and max(spans):
        kept = op.Einsum(*operands, equation=f"{given}->...{result}")
        return op.ReduceSum(kept, ints(*range(max(spans))), keepdims=False)
    return op.Einsum(*operands, equation=given + arrow + result)


@translates(CONTRACTIONS, "convolution")
def aten_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    convolve, dims = stock("aten::convolution"), rank(weight) - 2
    stride, padding, extra = (per_axis(each, dims) for each in (stride, padding, output_padding))
    if not transposed or all(more < step for more, step in zip(extra, stride, strict=True)):
        return convolve(input, weight, bias, stride, padding, dilation, transposed, extra, groups)
    # ConvTranspose takes only an output_padding below the stride. Pad can do all of the margins.
    whole = convolve(input, weight, None, stride, [0], dilation, True, [0] * dims, groups)
    ends = [more - pad for more, pad in zip(extra, padding, strict=True)]
    result = op.Pad(whole, ints(0, 0, *(-pad for pad in padding), 0, 0, *ends))
    return result if bias is None else result + op.Reshape(bias, ints(-1, *[1] * dims))


@translates(CONTRACTIONS, "_convolution")
def aten__convolution(*args: Any) -> Tensor:
    """Its further arguments only choose among cuDNN's kernels."""
    return aten_convolution(*args[:9])


@translates(CONTRACTIONS, "conv1d", "conv2d", "conv3d")
def aten_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """The stock ones don't repeat a lone stride, and conv3d's zero bias has a wrong shape."""
    is_batched, dims = rank(input) == rank(weight), rank(weight) - 2
    stride, padding, dilation = (per_axis(each, dims) for each in (stride, padding, dilation))
    batch = input if is_batched else op.Unsqueeze(input, ints(0))
    result = op.Conv(
        batch,
        weight,
        bias,
        strides=stride,
        pads=[*padding, *padding],
        dilations=dilation,
        group=groups,
    )
    return result if is_batched else op.Squeeze(result, ints(0))


@translates(CONTRACTIONS, "conv_tbc")
def aten_conv_tbc(self: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    x, kernel = op.Transpose(self, perm=[1, 2, 0]), op.Transpose(weight, perm=[2, 1, 0])
    return op.Transpose(op.Conv(x, kernel, bias, pads=[pad, pad]), perm=[2, 0, 1])


@translates(CONTRACTIONS, "_grouped_mm")
def aten__grouped_mm(
    self: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: int | None = None,
) -> Tensor:
    """Each run of rows times its own matrix. Rows past the last offset are 0."""
    if offs is None:
        return stock("aten::_grouped_mm")(self, mat2, None, bias, out_dtype)
    groups = static_size(offs, 0)
    if (rank(self), rank(mat2)) != (2, 3) or groups is None or bias is not None:
        raise NotImplementedError("Only rows times a fixed number of matrices can be translated.")
    bounds = op.Concat(ints(0), cast(offs, INT64), axis=0)
    ends = [sliced(bounds, 0, group, group + 1) for group in range(groups + 1)]
    parts = [
        op.MatMul(sliced(self, 0, ends[group], ends[group + 1]), op.Gather(mat2, group))
        for group in range(groups)
    ]
    rest = op.Concat(size_of(self, 0) - ends[-1], size_of(mat2, 2), axis=0)
    result = op.Concat(*parts, op.Expand(cast(0, self.dtype), rest), axis=0)
    return result if out_dtype in (None, -1) else op.Cast(result, to=out_dtype)


# It is in the table only once transformers has defined it.
translates(CONTRACTIONS, "transformers::grouped_mm_fallback")(aten__grouped_mm)
