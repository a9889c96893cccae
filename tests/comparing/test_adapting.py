"""Inputs as people save them."""

import numpy as np
import pytest

import onnxscript_nanfix as nanfix
from tests.models import noise, parsed

ONE = parsed("g(float[1,3] x) => (float[1,3] y) { y = Neg(x) }")
TWO = parsed("g(float[1,3] x, int64[n] k) => (float[n,3] y) { y = Gather(x, k) }")
X, K = noise(1, 3), np.int64([0, 0])


@pytest.mark.parametrize(
    ("given", "count", "note"),
    [
        ({"x": np.float64(X), "k": K}, 1, "converted 'x' from float64 to float32"),
        ({"x": X, "k": np.int32(K)}, 1, "converted 'k' from int32 to int64"),
        ({"x": X, "k": np.float64(K)}, 1, "converted 'k' from float64 to int64"),
        ({"x": X[0], "k": K}, 1, "gave 'x' a batch axis"),
        ({"x": noise(5, 3), "k": K}, 5, "took 'x' for samples"),
        ({"x": noise(5, 1, 3), "k": np.stack([K] * 5)}, 5, "took 'k' for samples"),
        ({"x": X, "k": K, "label": 3}, 1, "left out 'label'"),
    ],
)
def test_what_is_adjusted_is_said(given, count, note):
    report = nanfix.diagnose(TWO, [given])
    assert report.ok and report.compared == count and note in report.notes[0]
    with pytest.warns(UserWarning, match=note):
        outputs = nanfix.run(TWO, [given])
    np.testing.assert_array_equal([y[0] for (y,) in outputs], np.reshape(given["x"], (-1, 3)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x": X, "k": np.float32([0.5])}, "can't hold these values"),
        ({"x": np.float64(X) * 1e40, "k": K}, "can't hold these values"),
        ({"x": np.float64(X) * 1e-50, "k": K}, "can't hold these values"),
        ({"x": X, "k": np.uint64([2**63])}, "can't hold these values"),
        ({"x": noise(5, 3), "k": np.stack([K] * 4)}, "unequal numbers of samples"),
        ({"x": noise(2, 3), "k": K}, "may be one batch or as many samples"),
        ({"x": X, "k": np.int64([5])}, r"doesn't run on inputs\[0\]"),
    ],
)
def test_what_would_lose_something_or_is_ambiguous(given, message):
    for function in (nanfix.diagnose, nanfix.to_float16):
        with pytest.raises(ValueError, match=message):
            function(TWO, [given])


def test_a_folder_of_npy_files(tmp_path):
    for number in (10, 9):
        np.save(tmp_path / f"frame{number}.npy", X * number)
    np.testing.assert_array_equal(nanfix.run(ONE, tmp_path), [[X * -9], [X * -10]])
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "k.npy", K)
    assert nanfix.diagnose(TWO, tmp_path).compared == 1


def test_a_made_up_input_that_does_not_run_asks_for_real_ones():
    model = parsed("g(float[n] x) => (float[7] y) { y = Reshape(x, shape) }", shape=np.int64([7]))
    with pytest.raises(ValueError, match=r"made up from the signature\. Give real ones"):
        nanfix.diagnose(model)
