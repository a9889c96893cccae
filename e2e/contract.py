"""Equality under the contract."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

NAN, INF = float("nan"), float("inf")
FLOATS = (torch.float16, torch.float32, torch.float64)


def _array(x):
    """A complex tensor as ONNX holds it, with the two parts along a last axis."""
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).numpy(force=True)


def arrays(outputs):
    """The tensors and numbers in a nested result, as NumPy arrays."""
    return [
        _array(leaf) if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
        for leaf in pytree.tree_leaves(outputs)
        if leaf is not None
    ]


def ulp_error(actual, expected, scale=0.0):
    """The error of each element, in units in the last place of max(|expected|, scale).

    It is infinite where a NaN or an infinity is out of place. `expected` may be more precise.
    """
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype)
        largest = np.nextafter(np.finfo(actual.dtype).max, actual.dtype.type(0))
        size = np.minimum(np.maximum(np.abs(rounded), np.asarray(scale, actual.dtype)), largest)
        error = np.abs(actual.astype(np.longdouble) - expected) / np.spacing(size)
        special = ~np.isfinite(rounded) | ~np.isfinite(actual)
        same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    return np.where(special, np.where(same, 0.0, np.inf), error).astype(np.float64)


def difference(actual, expected, *, ulp=0, scale=0.0, signed_zeros=False):
    """How one output breaks the contract, or None.

    `scale` is for sums, whose error is in proportion to their terms and not to their result.
    """
    if actual.dtype != expected.dtype:
        return f"dtype is {actual.dtype}, not {expected.dtype}"
    if actual.shape != expected.shape:
        return f"shape is {actual.shape}, not {expected.shape}"
    if actual.dtype.kind == "f":
        wrong = ulp_error(actual, expected, scale) > ulp
        if signed_zeros:
            wrong |= (expected == 0) & (np.signbit(actual) != np.signbit(expected))
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    count = f"{wrong.sum()} of {wrong.size} differ"
    return f"{count}: at {first}, {actual[first]!r} is not {expected[first]!r}"


def assert_close(actual, expected, rtol, atol):
    """With no broadcast and no cast, which `assert_allclose` can't refuse in NumPy 1."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol, atol)
