"""Each form of attention gives eager's answer on special values, in every tier of its guard."""

import itertools

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from e2e import contract, harness
from e2e.contract import INF, NAN
from e2e.cuda import imitation
from e2e.harness import noise

WIDTH, HEADS = 8, 4
HALF, FLOAT = torch.float16, torch.float32
NEEDS_OPSET_23 = pytest.mark.skipif(
    onnxruntime.__version__.startswith("1.20."), reason="This ONNX Runtime loads no opset 23."
)
# The provider's own file, CUDA's on the imitation, and the default one there.
WAYS = {
    "plain": {},
    "node": {"opset_version": 23},
    "cuda": {"fixes": {"target": "cuda"}},
    "default on cuda": {"opset_version": 23},
}


def filled(keep, dtype, fill):
    return {"attn_mask": torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, fill)}


MASKS = {
    "none": lambda *_: {},
    "boolean": lambda keep, _: {"attn_mask": keep},
    "keys": lambda keep, _: {"attn_mask": keep.all(2, keepdim=True)},
    "float": lambda keep, dtype: filled(keep, dtype, -INF),
    "lowest": lambda keep, dtype: filled(keep, dtype, torch.finfo(dtype).min),
    "causal": lambda *_: {"is_causal": True},
    "triangle": lambda keep, _: {"attn_mask": keep.new_ones(keep.shape[2:]).tril()},
}


def split(x):
    return x.unflatten(-1, (-1, WIDTH)).transpose(1, 2)


def repeated(x, groups):
    batch, heads, length, width = x.shape
    spread = x[:, :, None].expand(batch, heads, groups, length, width)
    return spread.reshape(batch, heads * groups, length, width)


def spelled_out(q, k, v, scale, attn_mask=None, is_causal=False):
    """Eager's plain kernel, but for the later keys, which its fused one never reads.

    That one gives 0 for some rows with a NaN, by their length and the processor's vectors.
    """
    scores = q.float() @ k.float().mT * scale
    if attn_mask is not None:
        scores += attn_mask.float().log() if attn_mask.dtype == torch.bool else attn_mask
    if is_causal:
        scores.masked_fill_(torch.ones_like(scores).tril() == 0, -INF)
    return (torch.ops.aten._safe_softmax(scores, -1) @ v.float()).to(q.dtype)


class Layer(nn.Module):
    """`normed` names those of q, k and v that are projected from a norm, and of which input."""

    def __init__(self, normed, mask, groups=1):
        super().__init__()
        torch.manual_seed(0)
        self.normed, self.mask, self.groups = normed, mask, groups
        self.norm, self.narrow = nn.LayerNorm(HEADS * WIDTH), HEADS * WIDTH // groups
        widths = (HEADS * WIDTH, self.narrow, self.narrow)
        self.projections = nn.ModuleList(nn.Linear(HEADS * WIDTH, each) for each in widths)
        self.eval()

    def forward(self, x, y, z, keep, attend=F.scaled_dot_product_attention):
        given = dict(zip("xyz", (x, y, z), strict=True))
        q, k, v = (
            split(
                raw[..., : project.out_features] if name == "-" else project(self.norm(given[name]))
            )
            for name, raw, project in zip(self.normed, (x, y, z), self.projections, strict=True)
        )
        k, v = (repeated(each, self.groups) if self.groups > 1 else each for each in (k, v))
        options = MASKS[self.mask](keep, x.dtype)
        return attend(q, k, v, scale=0.25, **options).transpose(1, 2).flatten(2)


def inputs(dtype, length):
    keep = noise(2, 1, length, length) > -0.5
    keep[0, 0, 0] = keep[1, 0, 1, 1:] = False
    keep[1, 0, 1, 0] = True
    return *(noise(2, length, HEADS * WIDTH, dtype=dtype, seed=seed) for seed in range(3)), keep


def planted(dtype, length, skips_later_values):
    """Each special value in a first and a later token, and infinities that can kill a row."""
    yield inputs(dtype, length)
    for operand, token, value in itertools.product(range(3), (0, 2), (NAN, INF, -INF)):
        if not (skips_later_values and operand == 2 and token):
            args = inputs(dtype, length)
            args[operand][:, token, 1] = value
            yield args
    for own, others, tokens in itertools.product((-INF, 1, 0), (1, INF, -INF), (1, length)):
        q, k, v, keep = inputs(dtype, length)
        q[:, :2, 1], k[:, :tokens, 1] = own, others
        yield q, k, v, keep
    q, k, v, keep = inputs(dtype, length)
    # These scores are beyond float16, and exact in float32.
    yield q.sign() * 320, k.sign() * 320, v, keep


def loaded(model, example, way, provider, **options):
    axes = {0: "batch", 1: "length"}
    shapes = (axes, axes, axes, {0: "batch", 2: "length", 3: "length"})
    options = {"fixes": harness.fixes_for(provider)} | WAYS[way] | options
    program = harness.export_program(model, example, "export", dynamic_shapes=shapes, **options)
    proto = program.model_proto
    if "cuda" not in way or provider == imitation.CUDA:
        return program, harness.load(proto, provider)
    return program, lambda args: harness.run_session(imitation.Session(proto), args)


def cases():
    every = itertools.product(WAYS, (HALF, FLOAT), ("---", "x--", "xyy", "xxx"), MASKS, (1, 2))
    for number, (way, dtype, normed, mask, groups) in enumerate(every):
        marks = [pytest.mark.thorough] * bool(number % 11) + [NEEDS_OPSET_23] * (way != "plain")
        name = f"{way}-{str(dtype)[6:]}-{normed}-{mask}-{groups}"
        yield pytest.param(way, dtype, normed, mask, groups, marks=marks, id=name)


@pytest.mark.filterwarnings("ignore:.*axis name", "ignore:The 16-bit attention")
@pytest.mark.parametrize(("way", "dtype", "normed", "mask", "groups"), list(cases()))
@torch.no_grad()
def test_special_values(provider, way, dtype, normed, mask, groups):
    model = Layer(normed, mask, groups).to(dtype)
    _, run = loaded(model, inputs(dtype, 4), way, provider)
    tolerance = 2e-2 if dtype == HALF else 1e-4
    # CUDA's kernel for a mask goes by whether the length is a multiple of 4.
    for length in (5, 8):
        for number, args in enumerate(planted(dtype, length, mask == "causal")):
            (actual,), (expected,) = run(args), contract.arrays(model(*args, spelled_out))
            where = f"input {number} of length {length}"
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=where)
