"""Do no harm: every overridden overload, in every form that the stock exporter takes."""

import functools
import warnings

import onnx
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e.harness import DOORS, Function, export_program, expressions, noise
from e2e.old_torch import exportable
from e2e.ops.calls import CALLS
from onnxscript_nanfix.capture import torchlib

SHAPE = (2, 4, 6)
FORMS = {
    "dynamic-18": (torch.float32, SHAPE, 18),
    "dynamic-20": (torch.float64, SHAPE, 20),
    "dynamic-23": (torch.float16, SHAPE, 23),
    "empty": (torch.float32, (0, 4, 6), 20),
    "0-d": (torch.float32, (), 23),
    "integers": (torch.int64, SHAPE, 18),
    "exact-portable": (torch.float32, SHAPE, 18),
}
EVERY_FIX = {"exact": True, "target": "portable"}


def operands(dtype, shape):
    x, y = ((noise(*shape, seed=seed) * 3).to(dtype) for seed in (1, 2))
    # Eager raises on an integer division by zero.
    return x, y.masked_fill(y == 0, 1)


def eager_accepts(call, args):
    try:
        with warnings.catch_warnings(action="ignore"):
            expressions([call], "x y")(*args)
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):
        return False
    return True


@functools.cache
def accepted_calls(family, form):
    dtype, shape, _ = FORMS[form]
    return [call for call in CALLS[family] if eager_accepts(call, operands(dtype, shape))]


def marks(family, form):
    """What has no mark runs by default. `nox -s slow` has the rest."""
    is_long = family in ("ordering", "zeta")
    if family == "portable" or (family in ("extrema", "selection") and form == "dynamic-18"):
        return []
    if form == "empty" or (form in ("integers", "dynamic-18") and not is_long):
        return [pytest.mark.thorough]
    return [pytest.mark.slow]


# Eager warns of a variance without degrees of freedom.
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


@pytest.mark.parametrize(
    ("family", "form"),
    [
        pytest.param(family, form, marks=marks(family, form))
        for family in CALLS
        for form in FORMS
        if accepted_calls(family, form) and (family != "portable" or "portable" in form)
    ],
)
def test_matches_eager(export, family, form):
    dtype, shape, opset = FORMS[form]
    if family in ("random", "rrelu"):
        opset = min(opset, 21)  # ONNX Runtime has no random operator of a later one.
    dynamic = form.startswith("dynamic")
    args = operands(dtype, shape)
    function = expressions(exportable(accepted_calls(family, form), args, dynamic=dynamic), "x y")
    fixes = EVERY_FIX if form == "exact-portable" else {}
    # Accuracy has its own tests. These bounds have room for eager's own error, which in erfcx
    # grows with x^2, and for sums, whose terms here reach about 32.
    close = {"ulp": 64 if family == "special" else 32, "scale": 32 if family == "products" else 1}
    for door in DOORS:
        exported = export(
            function, *args, door=door, dynamic=dynamic, opset_version=opset, fixes=fixes
        )
        exported.check(**close)
        if dynamic:
            exported.check(*operands(dtype, (3, 5, 9)), **close)


@pytest.mark.parametrize("family", CALLS)
def test_eager_accepts_every_call_somewhere(family):
    accepted = {call for form in FORMS for call in accepted_calls(family, form)}
    assert accepted == set(CALLS[family])


@pytest.mark.thorough
def test_the_calls_reach_every_overload():
    table = nanfix.translation_table(**EVERY_FIX)
    args = operands(torch.float32, SHAPE)
    calls = [call for family in CALLS.values() for call in family if eager_accepts(call, args)]
    model = Function(expressions(exportable(calls, args), "x y"))
    program = export_program(model, args, "table", fixes=EVERY_FIX, optimize=False)
    reached = {node.target for node in program.exported_program.graph.nodes}
    # Sizes need dynamic shapes and are in test_dynamic.py. Grouped products are in the zoo.
    sizes = next(fix.overloads for fix in nanfix.fixes() if fix.name == "sizes")
    reached |= set(map(torchlib.resolve_overload, sizes))
    # These are split up before any table is asked, unless the program keeps them whole.
    composite = ("chunk", "narrow", "upsample_bilinear2d", "upsample_bicubic2d")
    reached |= {getattr(torch.ops.aten, name).default for name in composite}
    # They have tests of their own, in test_linalg.py, e2e/capture and e2e/vision.
    apart = (
        fix.overloads for fix in nanfix.fixes() if fix.name in ("linalg", "sequences", "vision")
    )
    reached |= {torchlib.resolve_overload(name) for names in apart for name in names}
    missed = [str(each) for each in table if each not in reached and "grouped_mm" not in str(each)]
    assert not missed, " ".join(missed)


@pytest.mark.parametrize("corners", [False, True])
def test_antialiasing_at_dynamic_sizes(export, corners):
    how = f"scale_factor=0.6, mode='bicubic', antialias=True, align_corners={corners}"
    exported = export(expressions([f"F.interpolate(x, {how})"]), noise(2, 2, 8, 8), dynamic=True)
    for size in ((8, 8), (5, 21)):
        exported.check(noise(1, 2, *size), ulp=16, scale=4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "family", ["arithmetic", "selection", "extrema", "logarithms", "attention"]
)
def test_bfloat16_gives_a_valid_model(family):
    # ONNX Runtime has almost no kernels to run it with.
    args = operands(torch.bfloat16, SHAPE)
    calls = exportable([call for call in CALLS[family] if eager_accepts(call, args)], args)
    model = Function(expressions(calls, "x y"))
    onnx.checker.check_model(export_program(model, args, "table").model_proto, full_check=True)
