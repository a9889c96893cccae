"""Calls that between them reach every overridden overload, by family.

`x` and `y` are tensors of one shape and dtype. A call is tried wherever eager accepts it.
"""

import onnxscript_nanfix as nanfix

CALLS = {
    "arithmetic": [
        *("x + y", "x - y", "x * y", "x / y", "x.add(y, alpha=2)", "x.sub(y, alpha=2)", "2 - x"),
        *("x.subtract(y)", "x.multiply(y)", "x.divide(y)", "x.true_divide(y)", "x * 0.1", "x + 1"),
        *(
            f"aten.{name}.Scalar(x, 3)"
            for name in (
                "add",
                "sub",
                "subtract",
                "mul",
                "multiply",
                "div",
                "divide",
                "true_divide",
            )
        ),
        *("aten.add.Scalar(x, 0.5)", "aten.mul.Scalar(x, 0.5)", "aten.sub.Scalar(x, 0.5)"),
        *("aten.div.Scalar(x, 0.5)", "prims.add(x, y)", "prims.sub(x, y)", "prims.mul(x, y)"),
        *("prims.div(x, y * y + 1)", "torch.scalar_tensor(3, dtype=x.dtype) + x", "2.5 ** x"),
        *("torch.full(x.shape, 3, dtype=x.dtype)", "torch.full_like(x, 3)", "x.new_full((2,), 3)"),
        *("aten.fill.Scalar(x, 3)", "x.masked_fill(x > y, 3)", "F.pad(x, (1, 2), value=3)"),
        *("aten.constant_pad_nd(x, [1, 0], 3)", "aten.where.Scalar(x > y, 1, 2)"),
        *(
            "aten.true_divide.Scalar(x, 0.5)",
            "torch.where(x > y, 1.5, 2)",
            "torch.where(x > y, 3, y)",
            "torch.where(x > y, 0.5, y)",
            "torch.where(x > y, x, 0.5)",
        ),
    ],
    "selection": [
        *("F.threshold(x, 1, 3)", "x.sign()", "x.sgn()", "x.clamp(-1, 1)", "x.clamp(y, y + 1)"),
        *("x.clamp_min(0)", "x.clamp_max(0)", "x.clamp_min(y)", "x.clamp_max(y)", "F.hardtanh(x)"),
        *("aten.clamp_min.default(x, 0.5)", "aten.clamp_max.default(x, 0.5)", "x.clamp(max=0.5)"),
    ],
    "portable": [
        *("x.relu()", "F.relu6(x)", "x.maximum(y)", "x.minimum(y)", "x.isnan()", "x.exp()"),
        *("prims.exp(x)", "(x * 1.0).logsumexp(-1)", "aten._softmax(x, -1, False)"),
        *("x.topk(2).values", "x.histc(4, -9.1, 9.2)"),
    ],
    "extrema": [
        *("x.amax(-1)", "x.amin(-1, True)", "x.max()", "x.min()", "x.max(-1)", "x.min(-1, True)"),
        *("x.aminmax(dim=-1)", "x.argmax(-1)", "x.argmin()", "prims.amax(x, [1])"),
        "prims.amin(x, [1])",
    ],
    "logarithms": [
        *("torch.xlogy(x, y)", "torch.xlogy(2.0, y)", "torch.xlogy(x, 2.0)", "x.log1p()"),
        *(f"torch.special.xlog1py({pair})" for pair in ("x, y", "2.0, y", "x, 2.0")),
        *("x.expm1()", "torch.special.expm1(x)", "F.logsigmoid(x)", "x.log2()", "x.log10()"),
        *("x.logaddexp(y)", "x.logaddexp2(y)", "x.logcumsumexp(-1)", "x.softmax(-1)"),
        *("x.log_softmax(-1, torch.float64)", "torch.special.softmax(x, 0, dtype=torch.float64)"),
        *("torch.special.log_softmax(x, -1)", "aten._log_softmax(x, -1, False)"),
    ],
    "special": [
        *("x.erfc()", "x.erfinv()", "x.lgamma()", "x.abs().digamma()", "x.i0()"),
        *(f"torch.special.{name}(x)" for name in "erfc erfcx log_ndtr ndtri i0e i1 i1e".split()),
        *("torch.special.modified_bessel_i0(x)", "torch.special.modified_bessel_i1(x)"),
    ],
    "trigonometry": [
        *(f"x.{name}()" for name in "acos acosh asin asinh atan atanh cos cosh sin sinh".split()),
        *(f"x.{name}()" for name in "tan tanh erf deg2rad rad2deg sinc angle".split()),
        *("torch.special.erf(x)", "torch.special.sinc(x)", "x.atan2(y)"),
    ],
    "activations": [
        *(f"F.{name}(x)" for name in "elu selu celu silu gelu mish softplus leaky_relu".split()),
        *("F.hardsigmoid(x)", "F.hardswish(x)", "x.sigmoid()", "F.glu(torch.cat([x, y], -1))"),
        *("F.gelu(x, approximate='tanh')", "F.prelu(x, y.new_ones(1) / 4)"),
        *("aten._prelu_kernel(x, y.new_ones(()) / 4)", "aten.elu(x, 2, 3, 0.5)"),
    ],
    "signs": [
        *("x.signbit()", "x.copysign(y)", "x.copysign(-0.0)", "x.heaviside(y)", "x.isinf()"),
        *("x.isposinf()", "x.isneginf()", "x.isfinite()", "x.isclose(y, 0.5, 1.0, True)"),
        *("x // y", "x // 2", "x.div(y, rounding_mode='floor')", "x.div(y, rounding_mode='trunc')"),
        *("aten.floor_divide.Scalar(x, 0.5)", "aten.div.Scalar_mode(x, 0.5, rounding_mode=None)"),
        *("x % y", "x % 1.5", "torch.remainder(7.0, y)", "x.fmod(y)", "x.fmod(1.5)"),
        *(
            "x.fmax(y)",
            "x.fmin(y)",
            "torch.where(x > y, x, y)",
            "x.masked_fill(x > y, y.new_ones(()))",
        ),
    ],
    "products": [
        *("torch.addmm(x[0, 0], x[0].T, y[0], beta=2, alpha=3)", "x.addcmul(x, y, value=2)"),
        *("torch.addmm(x[0, 0], x[0].T, y[0], beta=0)", "torch.baddbmm(x[:, :1], x.mT, y, beta=2)"),
        *("torch.addbmm(x.sum(0)[0], x.mT, y, alpha=2)", "torch.addmv(x[0, :, 0], x[0], y[0, 0])"),
        *("torch.addr(x[0], x[0, :, 0], y[0, 0], alpha=2)", "x.addcdiv(x, y, value=0.3)"),
        *("x.lerp(y, 0.3)", "x.lerp(y, y.clamp(0, 1))"),
    ],
    "indexing": [
        *("x.diagonal(1, 1, 2)", "x.diagonal(-1, -1, 0)", "torch.diagonal_copy(x, 1, 1, 2)"),
        *("x.diagonal_scatter(y.diagonal(1, 2, 1), 1, 2, 1)", "x[0].trace()"),
        *(
            f"x.scatter_reduce(-1, (y > 0).long() * x.dim(), y, '{reduce}', include_self={own})"
            for reduce in ("sum", "prod", "mean", "amax", "amin")
            for own in (True, False)
        ),
        *("x.scatter_add(-1, (y[:, :2] > 0).long(), y)", "x.scatter(1, y.argsort(1)[:, :2], y)"),
        *("x.scatter(-1, y.argsort(-1), 3)", "x.scatter(-1, y.argsort(-1), y, reduce='add')"),
        "x.scatter(-1, y.argsort(-1), 2, reduce='multiply')",
        "x.index_reduce(1, torch.tensor([0, 0, 2]), y[:, :3], 'mean')",
        "x.index_put((torch.tensor([0, 0]),), y[:1], accumulate=True)",
        "aten._unsafe_index_put(x, [torch.tensor([0, 0])], y[:1], True)",
    ],
    "ordering": [
        *("x.sort().values", "x.sort(dim=0, descending=True, stable=True)", "x.kthvalue(1).values"),
        *("x.median()", "x.nanmedian()", "x.median(-1)", "x.nanmedian(-1, True)"),
        *("torch.searchsorted(x.sort().values, y)", "torch.searchsorted(x.flatten().sort()[0], 1)"),
        *("torch.bucketize(x, torch.tensor([0, 2]))", "torch.bucketize(1, x.flatten().sort()[0])"),
        *("torch.isin(x // 1, y // 1)", "torch.isin(x, 1, invert=True)", "torch.isin(1, x)"),
        *("x.cumprod(-1)", "x.cummax(-1)", "x.cummin(0)"),
    ],
    "pooling": [
        *(
            f"F.{pool}{dims}d({x}, {arguments})"
            for dims, x in ((1, "x"), (2, "x"), (3, "x[None]"))
            for pool, arguments in (
                ("max_pool", "2, 1, 1"),
                ("max_pool", "2, 2, 1, ceil_mode=True, return_indices=True"),
                ("adaptive_max_pool", "3, return_indices=True"),
                ("avg_pool", "2, 2, 1, count_include_pad=False"),
            )
        ),
        *("F.adaptive_avg_pool2d(x, (3, 4))", "F.adaptive_avg_pool3d(x[None], (1, 2, 3))"),
        *("F.avg_pool2d(x, 3, 2, 1, True, divisor_override=2)", "F.max_pool2d(x, 2, 1, 1, 2)"),
    ],
    "reductions": [
        *(f"torch.linalg.vector_norm(x, {order}, -1)" for order in (0, 1, 2, 3, 1.5)),
        "torch.linalg.vector_norm(x, inf)",
        *("torch.linalg.vector_norm(x, keepdim=True)", "torch.cdist(x, y)", "F.pdist(x[0], 1)"),
        *("x.sum()", "x.sum((0, -1), True)", "x.mean()", "x.mean(-1, dtype=torch.float64)"),
        *("x.sign().prod()", "x.prod(-1)", "x.cumsum(-1)", "x.var(1) * 2", "prims.sum(x, [1])"),
    ],
    "normalization": [
        "F.batch_norm(x, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]), y[0, :, 0], y[0, :, 1])",
        "F.batch_norm(x, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]), training=True)",
        "F.batch_norm(x, None, None, y[0, :, 0], training=True)",
        *(
            "F.layer_norm(x, x.shape[-1:])",
            "torch.native_layer_norm(x, x.shape[1:], y[0], y[1], 0.1)",
        ),
        *(
            "F.group_norm(x, 1, y[0, :, 0], y[0, :, 1])",
            "F.instance_norm(x)",
            "torch.native_batch_norm(x, None, None, None, None, True, 0.1, 0.1)",
        ),
        "torch.native_group_norm(x, None, None, x.shape[0], x.shape[1], x.shape[2], 1, 0.1)",
        *("F.rms_norm(x, x.shape[-1:], eps=0.1)", "F.cross_entropy(x, y.argmax(1))"),
        "F.cross_entropy(x, y.argmax(1), y[0, :, 0].abs(), ignore_index=1, label_smoothing=0.2)",
        "F.cross_entropy(x, y.softmax(1), reduction='none')",
        "F.nll_loss(x[..., 0].float(), y[..., 0].argmax(1), reduction='none')",
    ],
    "miscellany": [
        *("torch.var_mean(x, -1)", "torch.std_mean(x, correction=0, keepdim=True)"),
        "F.embedding_bag((y[0] > 0).long(), x[0], mode='mean', padding_idx=1)",
        *(
            f"aten.{name}(x[0], (y[0, 0] > 0).long(), torch.tensor([0, 2, 2]))[0]"
            for name in ("embedding_bag", "_embedding_bag_forward_only")
        ),
        *("torch.unique(x // 1, return_inverse=True, return_counts=True)", "aten._unique(x)[0]"),
        *(
            "(x // 4).nonzero()",
            "x.logit(0.1)",
            "aten._softmax_backward_data(x, y.softmax(-1), -1, x.dtype)",
        ),
        *("torch.linspace(0.1, 7, 5, dtype=x.dtype)", "torch.linspace(x.max(), y.min(), 3)"),
        *("torch.linspace(x.max(), 1, 1)", "torch.linspace(1, x.max(), 4)"),
        *(
            "torch.arange(x.shape[1])",
            "torch.arange(1, 3)",
            "torch.arange(0.1, 2, 0.7).to(x.dtype)",
        ),
        *("F.multilabel_margin_loss(x[0], y[0].sign().long())",),
        *("F.interpolate(x, scale_factor=1.5, mode='linear')",),
        *(
            f"F.interpolate(x[None, :, :1, :1] * torch.arange(24).reshape(4, 6), "
            f"scale_factor=0.6, mode='{mode}', antialias=True)"
            for mode in ("bilinear", "bicubic")
        ),
        "aten._batch_norm_with_update(x, *(y[0, :, i] * 1 for i in range(4)), 0.1, 0.1)[0]",
    ],
    "attention": [
        "F.scaled_dot_product_attention(x[None], y[None], y[None], x[:, :, :1] > 0)",
        "aten._safe_softmax(x, -1)",
    ],
}

# Of the fixes that take only some shapes and dtypes, and have tests of their own for those.
_MATRIX = "(x[:, :4, :4] + 20 * torch.eye(4, dtype=x.dtype))"
WITHOUT_CASES = {
    "linalg": [f"{_MATRIX}.inverse()", f"torch.linalg.solve({_MATRIX}, y[:, :4])"],
    "sequences": [
        "F.ctc_loss(x[:, :2].log_softmax(-1), torch.tensor([[1], [2]]), [len(x)] * 2, [1, 1])"
    ],
}

for _fix in nanfix.fixes():
    if _fix._cases:
        CALLS.setdefault(_fix.name, []).extend(_fix._cases)
