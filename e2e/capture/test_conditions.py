"""A condition on sizes: as ONNX nodes, and the search for its other side."""

import onnx
import onnx_ir as ir
import pytest
import sympy
import torch
from torch.utils._sympy import functions

from e2e import harness
from onnxscript_nanfix.capture.conditions import Condition, value_at, variable
from onnxscript_nanfix.exporting.predicates import Predicates

A, B = variable("a"), variable("b")
_HALF = functions.IntTrueDiv(A, 2)
EXPRESSIONS = [
    *(functions.FloorDiv(A - 7, B + 1), functions.PythonMod(A - 7, B + 2), A * B - 3, A**2),
    *(functions.Max(A, B, 3), functions.Min(A - B, 2), functions.PowByNatural(2, B)),
    *(functions.TruncToInt(_HALF - 2), functions.CeilToInt(_HALF), functions.FloorToInt(_HALF)),
    *(functions.RoundToInt(_HALF), functions.FloatPow(functions.ToFloat(A), 0.5) > 2.0),
    *(sympy.Eq(A, B), sympy.Ne(A, 3), A >= B, A < 4, (A > 2) & (B <= 1), (A > 8) | sympy.Eq(B, 0)),
]


def test_onnx_computes_a_condition_as_python_does(provider):
    inputs = [ir.val(name, ir.DataType.INT64, []) for name in "ab"]
    predicates = Predicates({each.name: (each, None) for each in inputs})
    outputs = [predicates.write(each) for each in EXPRESSIONS]
    graph = ir.Graph(inputs, outputs, nodes=predicates.nodes, opset_imports={"": 18}, name="g")
    model = ir.to_proto(ir.Model(graph, ir_version=10))
    onnx.checker.check_model(model, full_check=True)
    run = harness.load(model, provider)
    for a, b in ((a, b) for a in (0, 1, 3, 4, 5, 9, 2**31 + 1) for b in (0, 1, 3, 9)):
        expected = [value_at(each, {"a": a, "b": b}) for each in EXPRESSIONS]
        assert [each.item() for each in run((torch.tensor(a), torch.tensor(b)))] == expected


@pytest.mark.parametrize(
    ("condition", "region"),
    [
        (sympy.Ne(functions.Mod(A, 1000), 7), [A > 500]),
        (sympy.Ne(A * 3, 370371), []),
        (A * B < 10**9, [B < 3]),
        ((A < 20) | (B < 30), []),
        (sympy.Ne(A, 1), [sympy.Eq(A + 4, B)]),
    ],
)
def test_the_search_finds_the_other_side(condition, region):
    condition, region = Condition(condition), list(map(Condition, region))
    points = search.beyond(condition, {"a": 4, "b": 8}, region, ())
    assert points
    assert all(not condition.holds(p) and all(c.holds(p) for c in region) for p in points)
    assert not search.beyond(condition, {"a": 4, "b": 8}, [*region, condition], ())
