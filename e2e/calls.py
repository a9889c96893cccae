"""Calls that between them reach every overridden overload, by family.

`x` and `y` are tensors of one shape and dtype. A call is tried wherever eager accepts it.
"""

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
            "torch.where(x > y, x, 0.5)",
        ),
    ],
    "selection": [
        *("F.threshold(x, 1, 3)", "x.sign()", "x.sgn()", "x.clamp(-1, 1)", "x.clamp(y, y + 1)"),
        *("x.clamp_min(0)", "x.clamp_max(0)", "x.clamp_min(y)", "x.clamp_max(y)", "F.hardtanh(x)"),
        *("aten.clamp_min.default(x, 0.5)", "aten.clamp_max.default(x, 0.5)", "x.clamp(max=0.5)"),
    ],
    "extrema": [
        *("x.amax(-1)", "x.amin(-1, True)", "x.max()", "x.min()", "x.max(-1)", "x.min(-1, True)"),
        *("x.aminmax(dim=-1)", "x.argmax(-1)", "x.argmin()", "prims.amax(x, [1])"),
        "prims.amin(x, [1])",
    ],
    "logarithms": ["torch.xlogy(x, y)", "torch.xlogy(2.0, y)", "torch.xlogy(x, 2.0)"],
    "attention": [
        "F.scaled_dot_product_attention(x[None], y[None], y[None], x[:, :, :1] > 0)",
        "aten._safe_softmax(x, -1)",
    ],
}
