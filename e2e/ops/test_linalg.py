"""Small matrices, against eager in float64."""

import itertools

import numpy as np
import pytest
import torch

from e2e import contract
from e2e.harness import DOORS, expressions, noise

T = torch.tensor
CALLS = [
    *("a.inverse()", "torch.linalg.inv_ex(a)", "torch.linalg.solve_ex(a, b)", "a.slogdet()"),
    *(f"torch.linalg.{call}" for call in ("inv(a)", "slogdet(a)", "cholesky(s)", "cholesky_ex(s)")),
    *(
        f"torch.linalg.solve({pair})"
        for pair in ("a, b", "a, b[..., 0]", "a, b[0, :, 0]", "a[0], b")
    ),
    *("torch.linalg.solve(a, b.mT, left=False)", "torch.linalg.cholesky(s.triu(), upper=True)"),
    *("b.cholesky_solve(s)", "b.cholesky_solve(s, True)", "s.cholesky_inverse()"),
    "b.triangular_solve(s[0], False, True)",
    *["s.cholesky()"] * hasattr(torch.ops.aten, "cholesky"),  # torch 2.14 has removed it.
    *(
        f"torch.linalg.solve_triangular(s, {b}, left={b == 'b'}, upper={up}, unitriangular={unit})"
        for b, up, unit in itertools.product(("b", "b.mT"), (True, False), (True, False))
    ),
]


def operands(batch, size, dtype):
    a = noise(batch, size, size, dtype=dtype)
    # No elimination without pivoting gets past this.
    a[:, 0, 0] = 0 if size > 1 else -2
    return a, noise(batch, size, 2, seed=1, dtype=dtype), a @ a.mT / size + torch.eye(size)


def compare(exported, args, tolerance):
    expected = contract.arrays(exported.model(*(each.double() for each in args)))
    for level in exported.sessions:
        for actual, wanted in zip(exported.run(*args, optimizer=level), expected, strict=True):
            assert actual.shape == wanted.shape
            assert actual.dtype == (
                args[0].numpy().dtype if wanted.dtype.kind == "f" else wanted.dtype
            )
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(("size", "dtype"), [(1, torch.float32), (3, torch.float64)])
def test_every_overload(export, door, size, dtype):
    axes = (({0: "batch"},) * 3,)
    exported = export(
        expressions(CALLS, "a b s"), *operands(5, size, dtype), door=door, dynamic_shapes=axes
    )
    for batch in (5, 4):
        compare(exported, operands(batch, size, dtype), 2e-7 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("size", [4, pytest.param(32, marks=pytest.mark.thorough)])
def test_accuracy(export, size):
    calls = [f"torch.linalg.{call}" for call in ("solve(a, b)", "slogdet(a)", "cholesky(s)")]
    args = operands(2, size, torch.float32)
    compare(export(expressions(calls, "a b s"), *args, door="export"), args, 2e-7)


def test_a_singular_matrix_gives_nan_and_spares_the_others(export):
    rows = [[1.0, 2, 3], [4, 5, 6], [7, 8, 9]]
    a = torch.stack([T(rows), torch.zeros(3, 3), torch.diag(T([1e-30, 1, 1e30]))])
    calls = ["torch.linalg.solve(a, a.sum(-1))", "torch.linalg.cholesky(a)", "a.slogdet()"]
    exported = export(expressions(calls, "a"), a + 99 * torch.eye(3), door="export")
    solution, factor, sign, logarithm = exported.run(a)
    assert np.isnan(solution[:2]).all() and np.isnan(factor[:2]).all()
    np.testing.assert_allclose(solution[2], 1)
    np.testing.assert_allclose(factor[2], a[2].sqrt(), 1e-6)
    assert sign.tolist() == [0, 0, 1] and logarithm[:2].tolist() == [-np.inf] * 2


@pytest.mark.thorough
def test_a_matrix_that_is_too_large(export):
    with pytest.raises(torch.onnx.OnnxExporterError, match="static size from 1 to 32, not 33"):
        export(torch.linalg.inv, torch.eye(33), door="export")
