"""A fully masked row is 0, and a real NaN shows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from e2e.contract import FLOATS, INF, NAN
from e2e.harness import expressions, noise

# Outputs are sums of values of about this size.
CLOSE = {"ulp": 16, "scale": 1.0}
CALLS = [
    f"F.scaled_dot_product_attention({arguments})"
    for arguments in (
        "q, k, v, keep",
        "q, k, v, torch.zeros_like(keep, dtype=q.dtype).masked_fill(~keep, -inf)",
        "q, k, v, keep[:, :, :1]",
        "q, k, v, keep[0, 0]",
        "q, k, v, keep, scale=0.3",
        "q, k, v, keep, scale=-0.3",
        "q, k, v[..., :3], keep",
        "q, k[:, :2], v[:, :2], keep, enable_gqa=True",
        "q, k[:1], v[:1], keep",
        "q[:, 0], k[:, 0], v[:, 0], keep[:, 0]",
    )
]
UNMASKED = [
    f"F.scaled_dot_product_attention({arguments})"
    for arguments in (
        "q, k, v",
        "q, k, v, is_causal=True",
        "q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True",
        "q[0], k[0], v[0], is_causal=True",
        "q, k, v, torch.full_like(keep, torch.finfo(q.dtype).min, dtype=q.dtype) * ~keep",
    )
]


def inputs(dtype, batch=2, queries=5, keys=6):
    q, k, v = (
        noise(batch, 4, length, 8, dtype=dtype, seed=seed)
        for seed, length in enumerate((queries, keys, keys))
    )
    keep = noise(batch, 1, queries, keys) > -0.5
    keep[0, 0, 0] = keep[-1, 0, -1] = False
    return q, k, v, keep


def export_calls(export, calls, dtype, opset):
    axes = {0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO}
    shapes = ((axes, axes, axes, axes | {3: torch.export.Dim.AUTO}),)
    function = expressions(calls, "q k v keep")
    return export(function, *inputs(dtype), dynamic_shapes=shapes, opset_version=opset)


def marks(dtype, opset):
    return [pytest.mark.thorough] * (dtype != torch.float32 and opset != 18)


@pytest.fixture(
    scope="module",
    params=[pytest.param((d, opset), marks=marks(d, opset)) for d in FLOATS for opset in (18, 23)],
    ids=str,
)
def masked(request, export):
    return export_calls(export, CALLS, *request.param)


def test_masked_rows_are_zero(masked):
    masked.check(**CLOSE)
    masked.check(*inputs(masked.args[0].dtype, batch=3, queries=19, keys=33), **CLOSE)
    np.testing.assert_array_equal(masked.run()[0][0, :, 0], 0)


@pytest.mark.parametrize("operand", [0, 1, 2], ids=["query", "key", "value"])
@pytest.mark.parametrize("row", [0, 2])
def test_a_real_nan_shows(masked, operand, row):
    args = inputs(masked.args[0].dtype)
    args[operand][0, 1, row, 2] = NAN
    masked.check(*args, **CLOSE)
    assert np.isnan(masked.run(*args)[0]).any()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "opset"),
    [pytest.param(d, opset, marks=marks(d, opset)) for d in FLOATS for opset in (18, 20, 23)],
    ids=str,
)
def test_causal_unmasked_and_finite_masks(export, dtype, opset):
    exported = export_calls(export, UNMASKED, dtype, opset)
    exported.check(**CLOSE)
    exported.check(*inputs(dtype, batch=3, queries=9, keys=4), **CLOSE)


def test_a_causal_row_ignores_a_later_nan_key(export):
    q, k, v, _ = inputs(torch.float32)
    k[0, 0, 3, 0] = NAN
    export(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), q, k, v).check(
        **CLOSE
    )


def test_a_row_of_infinitely_low_scores_is_zero(export):
    q, k, v, keep = inputs(torch.float32)
    q[0, 0, 1] = -INF
    export(F.scaled_dot_product_attention, q, k.abs(), v, keep).check(**CLOSE)


def test_opset_23_has_a_float32_attention_node_where_keys_and_values_are_bounded(export):
    def bounded(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k.tanh(), v.tanh(), keep)

    options = {"opset_version": 23, "fixes": {"target": "onnxruntime"}}
    exported = export(bounded, *inputs(torch.float32), door="export", **options)
    assert "Attention" in exported.op_types
    # CUDA's fused kernel would make NaN of an infinity.
    exported = export(F.scaled_dot_product_attention, *inputs(torch.float32), **options)
    assert "Attention" not in exported.op_types


class Padded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attention = torch.nn.MultiheadAttention(16, 2, batch_first=True)
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder = torch.nn.TransformerEncoder(layer, 2)

    def forward(self, x, padding):
        attended, _ = self.attention(x, x, x, key_padding_mask=padding, need_weights=False)
        return attended, self.encoder(x, src_key_padding_mask=padding)


@pytest.mark.thorough
@pytest.mark.parametrize("opset", [18, 23])
def test_modules_with_an_all_padding_row(export, opset):
    padding = torch.tensor([[0, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1]]).bool()
    exported = export(Padded(), noise(3, 4, 16), padding, opset_version=opset)
    exported.check(**CLOSE)
    assert np.isfinite(exported.run()).all()
