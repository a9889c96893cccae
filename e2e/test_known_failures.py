"""Small inputs on which the stock export disagrees with eager, one for each kind of fault."""

import pytest
import torch
import torch.nn.functional as F

from e2e.contract import INF, NAN
from e2e.harness import expressions, noise

F16, F64 = torch.float16, torch.float64


def t(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


ROWS = t([NAN, 1, 2], [2, 1, NAN], [1, NAN, 2], [1, 2, 3], [INF, -INF, 0], [-INF] * 3)
EDGES = t(NAN, -INF, -2, 0, 0.1, 0.5, 1, 2, INF, dtype=F64)
KEEP = t([0, 0, 0], [0, 1, 0], [0, 1, 1], dtype=torch.bool)
HEADS = noise(1, 2, 3, 4).abs()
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
]
THROUGH_EXPORT = [
    ("x.clamp(0, 1).clamp(2, 3)", t(0.5)),
    ("x.sum(0)", t([1, 2], [3, 4], dtype=F16)),
]


def cases(table, **options):
    return [pytest.param(source, inputs, options, id=source) for source, *inputs in table]


@pytest.mark.parametrize(
    ("source", "inputs", "options"),
    [*cases(THROUGH_THE_TABLE), *cases(THROUGH_EXPORT, door="export")],
)
def test_matches_eager(export, source, inputs, options):
    function = expressions([source], " ".join("xyz"[: len(inputs)]))
    export(function, *inputs, **options).check(ulp=4)
