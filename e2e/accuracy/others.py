"""The budgets of the fixes that are no elementwise function with a true value from mpmath."""

import numpy as np
import torch

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.accuracy.functions import FUNCTIONS
from e2e.ops.calls import WITHOUT_CASES

SHAPE = (8, 32, 64)
_INDEX = "y.argsort(-1) // 4"
# Calls on normal noise `x` and `y`. A fix that is not named here is measured on its own cases.
_CALLS = {
    "addmm": [
        "torch.baddbmm(x[..., :32], x, y.mT, beta=0.3, alpha=0.7)",
        "x.addcmul(x, y, value=0.3)",
    ],
    "amax": ["x.amax(1)", "x.min()"],
    "argmax": ["x.argmax(1)"],
    "attention": ["F.scaled_dot_product_attention(x, y, y, x[..., :32] > -1)"],
    "avg_pool": ["F.avg_pool2d(x, 3, divisor_override=2)", "F.adaptive_avg_pool2d(x, (5, 7))"],
    "batch_norm": ["F.batch_norm(x, None, None, y[0, :, 0], y[0, :, 1], training=True)"],
    "cdist": ["torch.cdist(x, y)", "torch.cdist(x, y, p=1)"],
    "clamp": ["x.clamp(min=0.25)", "x.clamp(y, y.abs())"],
    "cross_entropy": ["F.cross_entropy(x, y.argmax(1), label_smoothing=0.25, reduction='none')"],
    "cumulative": ["x.cumprod(-1)", "x.cummax(-1).values"],
    "diagonal": ["x.diagonal(1, 1, 2)"],
    "division": ["x // y", "x % y", "x.fmod(y)"],
    "embedding_bag": [f"F.embedding_bag(({_INDEX})[0], x[0], mode='mean')"],
    "epsilon": ["x + 2**-30", "x * (1 - 2**-20)", "x / y"],
    # Not nextafter, whose result in float64 is another number.
    "exponents": ["x.frexp()"],
    "fmax": ["x.fmax(y)", "x.fmin(y)"],
    "interpolate": ["F.interpolate(x[None], scale_factor=0.75, mode='bilinear', antialias=True)"],
    "isinf": ["(x / y.round()).isinf()", "x.isclose(y, 0.5)"],
    "lerp": ["x.abs().lerp(y.abs(), 0.25)"],
    "linalg": WITHOUT_CASES["linalg"],
    "long_sums": ["x.abs().repeat(16, 16, 1).sum()"],
    "margin_loss": [
        "F.multilabel_margin_loss(x[0], (y[0].argsort(-1) - 8).clamp(min=-1), reduction='none')"
    ],
    "max_pool": ["F.max_pool2d(x, 3)", "F.adaptive_max_pool2d(x, (5, 7))"],
    "negative_zero": ["torch.where(x < 1, x, y)"],
    "norm": [f"torch.linalg.vector_norm(x, {order}, -1)" for order in (1, 2, 3)],
    "normalization": ["F.layer_norm(x, (64,))", "F.group_norm(x, 4)", "F.instance_norm(x)"],
    "portable": ["x.relu()", "x.exp()", "x.logsumexp(-1)"],
    "scalars": ["x * 0.25", "x.masked_fill(x > y, 0.25)"],
    "scatter": [f"x.scatter_reduce(-1, {_INDEX}, y, '{how}')" for how in ("sum", "mean", "prod")],
    "search": ["torch.searchsorted(x.sort().values, y)"],
    "sequences": WITHOUT_CASES["sequences"],
    "sigmoid_tail": ["F.silu(x * 8)"],
    "sign": ["x.sign()"],
    "signbit": ["x.copysign(y)", "x.signbit()"],
    "softmax": ["x.softmax(-1)", "x.log_softmax(-1)"],
    "sort": ["x.sort(stable=True)", "x.median(-1).values"],
    "sum_dtype": ["x.sum(-1)", "x.mean(1)", "x.cumsum(-1)"],
    "threshold": ["F.threshold(x, 0.25, 0.5)"],
    "unique": ["torch.unique(x)"],
    "variance": ["x.var(-1)", "torch.var_mean(x, 1)"],
    "vision": [
        "torch.ops.onnxscript_nanfix.nms_by_class("
        "x[0, :, :4].sort().values, y[0, :, 0], (y[1, :, 0] > 0).long(), 0.3)"
    ],
}
_ELEMENTWISE = {function.fix for function in FUNCTIONS.values()}
OTHERS = {fix.name: fix for fix in nanfix.fixes() if fix.name not in _ELEMENTWISE}


def dtypes_of(name):
    # Long sums are mended by accumulating in float64, so a float64 sum stays as it is.
    # ONNX suppresses only boxes of float32.
    return ("float32",) if name in ("long_sums", "vision") else ("float32", "float64")


def worst_error(name, dtype, provider, door="export"):
    """In ULP, against eager in float64. A sum's error counts in ULP of its largest result."""
    fix = OTHERS[name]
    function = harness.expressions(_CALLS.get(name) or fix._cases, "x y")
    args = [harness.noise(*SHAPE, dtype=getattr(torch, dtype), seed=seed) for seed in (1, 2)]
    fixes = {"exact": fix.exact, "target": fix.target or "onnxruntime"}
    exported = harness.Exported(function, *args, provider=provider, door=door, fixes=fixes)
    true, worst = contract.arrays(function(*(x.double() for x in args))), 0.0
    for level in exported.sessions:
        for actual, wanted in zip(exported.run(optimizer=level), true, strict=True):
            if actual.dtype.kind not in "fc":
                worst = max(worst, 0.0 if np.array_equal(actual, wanted) else np.inf)
            else:
                scale = np.abs(wanted).max() if fix.budget_ulp >= 16 else 0
                worst = max(worst, contract.ulp_error(actual, wanted, scale).max())
    return worst
