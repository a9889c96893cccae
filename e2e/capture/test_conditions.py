"""A condition on sizes: as ONNX nodes, and before the solver."""

import dataclasses

import onnx
import onnx_ir as ir
import pytest
import sympy
import torch
from torch.utils._sympy import functions

from e2e import harness
from onnxscript_nanfix.branching.solving import Solver
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.capture.capturing import Choices, capture
from onnxscript_nanfix.capture.conditions import Condition, value_at, variable
from onnxscript_nanfix.capture.inputs import Call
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


@pytest.fixture(scope="module")
def solver():
    call = Call("the example", (torch.ones(4), torch.ones(8)), {})
    first = capture(harness.Function(torch.outer), call, Choices({}))
    return Solver(Space(dataclasses.replace(first, symbols={(0, 0): "a", (1, 0): "b"}), "xy", {}))


@pytest.mark.parametrize(
    "conditions",
    [
        [sympy.Eq(functions.Mod(A, 1000), 7), A > 500],
        [sympy.Eq(A * 3, 370371)],
        [A * B >= 10**9, B < 3],
        [A > 3000, sympy.Ne(functions.Mod(A, 512), 0)],
        [sympy.Eq(functions.FloorDiv(A, 14) * functions.FloorDiv(B, 14), 1369), sympy.Eq(A, B)],
        [sympy.Eq(functions.PowByNatural(2, A), 1024)],
        [sympy.Eq(functions.TruncToInt(functions.ToFloat(A) * 0.29), 28), A >= 100],
    ],
    ids=str,
)
def test_a_witness_is_found_and_never_proved_away(solver, conditions):
    conditions = list(map(Condition, conditions))
    point = solver.witness(conditions)
    assert all(each.holds(point) for each in conditions)
    assert not solver.is_empty(conditions)


@pytest.mark.parametrize(
    "conditions",
    [
        [sympy.Eq(functions.Mod(A, 4), 1), sympy.Eq(functions.Mod(A, 2), 0)],
        [A > 8, functions.FloorDiv(A, 2) < 4],
        [functions.CeilToInt(_HALF) < functions.FloorDiv(A, 2)],
        [A > 2**50],
    ],
    ids=str,
)
def test_no_tensor_has_these_sizes(solver, conditions):
    assert solver.is_empty(list(map(Condition, conditions)))


@pytest.mark.parametrize("expression", [x for x in EXPRESSIONS if x.is_integer], ids=str)
def test_the_solver_computes_as_python_does(solver, expression):
    for point in ({"a": a, "b": b} for a in (0, 1, 3, 5, 9) for b in (0, 3)):
        there = [Condition(sympy.Eq(variable(name), size)) for name, size in point.items()]
        right = Condition(sympy.Eq(expression, value_at(expression, point), evaluate=False))
        assert not solver.is_empty([*there, right])
