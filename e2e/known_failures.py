"""Small inputs on which the stock export disagrees with eager, one for each kind of fault."""

import torch
import torch.nn.functional as F

from e2e.contract import INF, NAN
from e2e.harness import noise

F16, F64 = torch.float16, torch.float64


def t(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


ROWS = t([NAN, 1, 2], [2, 1, NAN], [1, NAN, 2], [1, 2, 3], [INF, -INF, 0], [-INF] * 3)
EDGES = t(NAN, -INF, -2, 0, 0.1, 0.5, 1, 2, INF, dtype=F64)
KEEP = t([0, 0, 0], [0, 1, 0], [0, 1, 1], dtype=torch.bool)
HEADS = noise(1, 2, 3, 4).abs()
INDEX = torch.tensor([0, 0, 1])
ATTEND = "F.scaled_dot_product_attention"

# Each is an expression in x, y and z, then those inputs.
THROUGH_THE_TABLE = [
    ("torch.xlogy(x, y)", t(0, 0, 0, 2, 2), t(NAN, 0, 3, NAN, 3)),
    ("torch.xlogy(0.0, x)", t(NAN, 0, 3)),
    ("F.threshold(x, 0.1, 0.3)", EDGES),
    ("x.sign()", EDGES.float()),
    ("x.clamp(min=0.1)", EDGES.float()),
    ("x.clamp(-1.0, nan)", t(-4, 6)),
    ("x.amax(1)", ROWS),
    ("x.amin(1)", ROWS),
    ("x.amax()", t([1, NAN], [3, 2])),
    ("(x + 1e-9).log()", t(0, 1)),
    ("x / (x.norm() + 1e-8)", t(0, 0)),
    ("(x * (1 - 1e-6)).atanh()", t(1, 0.5)),
    ("x * 0.1", t(1, 3, dtype=F64)),
    ("x.clamp(min=1e-300).log()", t(0, 3, dtype=F64)),
    (f"{ATTEND}(x, x, x, y)", HEADS, KEEP),
    (f"{ATTEND}(x, x, x, attn_mask=y)", HEADS, torch.zeros(3, 3).masked_fill(~KEEP, -INF)),
    (f"{ATTEND}(x, y, x, z)", HEADS, F.pad(HEADS[..., 1:], (1, 0), value=NAN), KEEP | True),
    ("x.argmax(1)", ROWS),
    ("x.max(1)", ROWS),
    ("x.log1p()", t(3e-9, 1e-5, -1, INF)),
    ("x.expm1()", t(3e-9, 1e-5, -INF, INF)),
    ("F.logsigmoid(x)", t(-120, -19, -16.5, 20)),
    ("F.binary_cross_entropy_with_logits(x, y, reduction='none')", t(-25, -17, 2), t(1, 1, 0)),
    ("x.logaddexp(y)", t(95, -150, -INF, INF), t(0, -151, -INF, INF)),
    ("x.logcumsumexp(0)", t(-INF, 1, 2, 150)),
    ("torch.special.erfcx(x)", t(5, 12)),
    ("F.max_pool1d(x, 2)", t([[NAN, 3, 3, NAN, NAN, NAN, -INF, -INF]])),
    ("x.scatter_reduce(0, y, z, 'amax', include_self=False)", t(0, 0), INDEX[1:], t(-INF, 6)),
    ("x.diagonal()", t([1, NAN], [INF, 2])),
    ("torch.baddbmm(x, y, z, beta=0)", t([[NAN]]), t([[2]]), t([[3]])),
    ("x.atan2(y)", t(0, -0.0, NAN, INF), t(-2, -2, 3, INF)),
    ("torch.floor_divide(x, y)", t(1, -3), t(0.1, INF)),
    ("x.remainder(y)", t(1e10, 3), t(7, INF)),
    ("x.signbit()", t(-0.0, 0.0, -1)),
    ("x.isinf()", t(1e200, INF, dtype=F64)),
    ("x.scatter_reduce(0, y, z, 'mean', include_self=False)", t(0, 0), INDEX, t(2, 6, 5)),
    ("F.avg_pool2d(x, 2, divisor_override=2)", noise(1, 1, 4, 4).abs()),
    ("torch.where(x.isnan(), x.nanmedian(0).values, x)", ROWS[:4]),
    ("x.fmax(y)", t(NAN, 1, NAN), t(2, NAN, NAN)),
    ("x.copysign(y)", t(1, 2), t(-0.0, 0.0)),
    ("F.softplus(x)", t(-30, 0, 25, 800, dtype=F64)),
    ("x.sigmoid().log()", t(-16.5, -19, -30)),
]
THROUGH_EXPORT = [("x.clamp(0, 1).clamp(2, 3)", t(0.5)), ("x.sum(0)", t([1, 2], [3, 4], dtype=F16))]

WITH_EXACT = [("1 / torch.where(x < 1, x, 1.0)", t(-0.0, 2))]
