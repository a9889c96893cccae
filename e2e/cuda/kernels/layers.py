"""Pools, norms, attention and their kin."""

import numpy as np

from e2e.cuda.kernels.call import kernel, lowest, wide

# A mask up to this hides its key: `kCutlassSafeMaskFilterValue` in the provider's source.
_HIDDEN = -1e30


@kernel("MaxPool GlobalMaxPool")
def _max_pool(call):
    """cuDNN keeps a NaN, and starts from a finite value. It gives no indices."""
    x = call.x
    if any(call.node.output[1:]) or x.dtype.kind in "iu":
        return call.on_the_cpu()

    def pooled(values):
        if call.node.op_type == "MaxPool":
            return call.on_the_cpu(values)[0]
        return values.max(tuple(range(2, x.ndim)), keepdims=True)

    has_nan = pooled(np.isnan(x).astype(np.float32)) > 0
    return [np.where(has_nan, np.nan, pooled(np.fmax(x, lowest(x.dtype)))).astype(x.dtype)]


@kernel("InstanceNormalization")
def _instance_norm(call):
    """A batch of several has a kernel of its own, which holds the statistics in the dtype."""
    x = call.x
    if len(x) < 2 or not x.size:
        return call.on_the_cpu()
    axes, shape = tuple(range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    scale, bias = (each.reshape(shape) for each in call.inputs[1:])
    exact, count = x.astype(np.float64), x[0, 0].size
    mean = exact.mean(axes, keepdims=True)
    # cuDNN gives the unbiased variance, which is then corrected.
    unbiased = np.square(exact - mean).sum(axes, keepdims=True) / np.float64(count - 1)
    variance = (unbiased * (count - 1) / count).astype(x.dtype)
    deviation = np.sqrt(wide(variance) + call.attribute("epsilon", 1e-5))
    return [((wide(x) - mean.astype(x.dtype)) / deviation * scale + bias).astype(x.dtype)]


@kernel("GroupNormalization")
def _group_norm(call):
    """It is made of reductions, which don't drift as the CPU's do."""
    x, groups = call.x, call.attribute("num_groups")
    if call.opset < 21 or not x.size:
        return call.on_the_cpu()
    grouped = x.astype(np.float64).reshape(len(x), groups, -1)
    deviation = np.sqrt(grouped.var(2, keepdims=True) + call.attribute("epsilon", 1e-5))
    plain = ((grouped - grouped.mean(2, keepdims=True)) / deviation).reshape(x.shape)
    scale, bias = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in call.inputs[1:])
    return [(plain * scale + bias).astype(x.dtype)]


@kernel("LayerNormalization RMSNormalization")
def _layer_norm(call):
    """float64 is computed in float32."""
    if call.x.dtype != np.float64:
        return call.on_the_cpu()
    y, *statistics = call.on_the_cpu(*(x if x is None else x.astype("f") for x in call.inputs))
    return [y.astype(np.float64), *statistics]


@kernel("Resize")
def _resize(call):
    """Not recorded with neighbours that cancel. Terms are rounded to float16 before their sum."""
    x = call.x
    if x.dtype != np.float16 or call.attribute("mode") != "linear" or call.attribute("antialias"):
        return call.on_the_cpu()
    return [call.on_the_cpu(np.maximum(x, 0))[0] + call.on_the_cpu(np.minimum(x, 0))[0]]


@kernel("ConvTranspose")
def _conv_transpose(call):
    """Not recorded with a NaN weight. That meets the padding's zeros, all over its channel."""
    (y,), weight, groups = call.on_the_cpu(), wide(call.input(1)), call.attribute("group", 1)
    is_special = np.isnan(weight).reshape(groups, -1, weight.shape[1], weight[0, 0].size)
    channels = is_special.any((1, 3)).reshape(-1, *[1] * (y.ndim - 2))
    return [np.where(channels & np.isfinite(y), np.nan, y).astype(y.dtype)]


def _lstm_steps(x, w, r, bias, lengths, h, c, times):
    y = np.zeros((len(x), *h.shape), x.dtype)
    for t in times:
        gates = np.split(x[t] @ w.T + h @ r.T + sum(np.split(bias, 2)), 4, -1)
        into, out, forget = (1 / (1 + np.exp(-each)) for each in gates[:3])
        cell, is_inside = forget * c + into * np.tanh(gates[3]), (t < lengths)[:, None]
        h, c = np.where(is_inside, out * np.tanh(cell), h), np.where(is_inside, cell, c)
        y[t] = np.where(is_inside, h, 0)
    return y, h, c


@kernel("LSTM")
def _lstm(call):
    """cuDNN keeps a NaN, which the CPU's kernel loses."""
    x, w, r, bias, lengths, h, c, peepholes = map(call.input, range(8))
    others = ("activations", "clip", "input_forget", "layout")
    if peepholes is not None or any(map(call.attribute, others)) or x.dtype == np.float64:
        return call.on_the_cpu()
    zeros = np.zeros((len(w), x.shape[1], r.shape[-1]), x.dtype)
    bias = np.zeros((len(w), 2 * r.shape[1]), x.dtype) if bias is None else bias
    lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
    states = (wide(zeros if each is None else each) for each in (h, c))
    passes = []
    for n, (*weights, own_h, own_c) in enumerate(
        zip(*map(wide, (w, r, bias)), *states, strict=True)
    ):
        is_backward = n or call.attribute("direction") == "reverse"
        times = range(len(x))[:: -1 if is_backward else 1]
        passes.append(_lstm_steps(wide(x), *weights, lengths, own_h, own_c, times))
    exact = map(np.stack, zip(*passes, strict=True), (1, 0, 0))
    return [y.astype(x.dtype) for y in exact]


def _is_fused(q, k, v, mask):
    is_aligned = q.shape[-1] % 8 == v.shape[-1] % 8 == 0 and (mask is None or k.shape[2] % 4 == 0)
    return is_aligned and (q.dtype != np.float32 or q.shape[1] == k.shape[1])


def _heads(x, count):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2)


@kernel("Attention")
def _attention(call):
    """The unfused kernel takes a row for empty if it has no score above -inf, a NaN aside."""
    others = (call.input(position) is not None for position in (4, 5, 6))
    if any(others) or any(call.node.output[1:]) or call.attribute("softcap") or not call.x.size:
        return call.on_the_cpu()
    q, mask = _heads(call.x, call.attribute("q_num_heads")), call.input(3)
    k, v = (_heads(each, call.attribute("kv_num_heads")) for each in call.inputs[1:3])
    is_fused, dtype, groups = _is_fused(q, k, v, mask), q.dtype, q.shape[1] // k.shape[1]
    q, k, v = wide(q), wide(k).repeat(groups, 1), wide(v).repeat(groups, 1)
    if is_fused and dtype == np.float32:
        # It splits a float32 into a high and a low part, and inf - inf is NaN.
        q, k, v = (np.where(np.isinf(each), np.nan, each) for each in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * np.float32(call.attribute("scale") or q.shape[-1] ** -0.5)
    is_live = np.ones(scores.shape, bool)
    if mask is not None:
        bias = np.where(mask, 0, -np.inf).astype("f") if mask.dtype == bool else wide(mask)
        scores, is_live = scores + bias, is_live & ~(bias <= max(_HIDDEN, float(lowest(dtype))))
    if call.attribute("is_causal"):
        scores, is_live = np.where(np.tri(*scores.shape[2:]), scores, -np.inf), np.tril(is_live)
    top = np.fmax.reduce(scores, -1, keepdims=True, initial=-np.inf)
    weights, is_live = np.exp(scores - top), is_live.any(-1, keepdims=True)
    weights /= weights.sum(-1, keepdims=True)
    if is_fused:
        y = np.where(is_live, weights @ v, 0)
    else:
        y = np.where(is_live & (top > -np.inf), weights, 0) @ v
    return [
        (y if call.x.ndim == 4 else y.swapaxes(1, 2).reshape(*call.x.shape[:2], -1)).astype(dtype)
    ]
