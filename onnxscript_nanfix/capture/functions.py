"""torch's functions that read a tensor's values or sizes as plain numbers, written without that.

Each takes the function's own arguments. It returns NotImplemented where torch can do without it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._refs
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _disable_current_modes

from onnxscript_nanfix.capture import markers, operators, pieces, quantizing, sequences
from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.conditions import Condition, Kind, in_variables
from onnxscript_nanfix.capture.programs import size_in_example
from onnxscript_nanfix.capture.steps import SYMBOLS, expression_of

_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **sequences.FUNCTIONS,
    **quantizing.FUNCTIONS,
    **pieces.FUNCTIONS,
}


def _replaces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(replacement: Callable[..., Any]) -> Callable[..., Any]:
        _REPLACEMENTS.update(dict.fromkeys(functions, replacement))
        return replacement

    return register


def prepared(function: Any, args: Any, kwargs: Any, met: Sequence[Condition]) -> tuple[Any, Any]:
    """The arguments of a call that the model makes, after it has met these conditions."""
    args = tuple(tuple(each) if isinstance(each, pieces.Pieces) else each for each in args)
    kwargs = {key: tuple(x) if isinstance(x, pieces.Pieces) else x for key, x in kwargs.items()}
    if function is F.pad and len(args) > 1:
        args = (args[0], _never_cropping(args[1], met), *args[2:])
    elif function is F.pad:
        kwargs["pad"] = _never_cropping(kwargs["pad"], met)
    return args, kwargs


def _never_cropping(widths: Sequence[Any], met: Sequence[Condition]) -> list[Any]:
    """After `if n < m`, `m - n` is `max(m - n, 0)`, and that pads by 0 on the other side."""
    orders = (each.expression for each in met if each.kind is Kind.BRANCH)
    positive = {each.gts - each.lts for each in orders if hasattr(each, "gts")}

    def is_positive(width: Any) -> bool:
        if not isinstance(width, torch.SymInt):
            return False
        expression = in_variables(expression_of(width))
        return expression in positive and not expression.is_nonnegative

    return [torch.sym_max(width, 0) if is_positive(width) else width for width in widths]


def call(function: Any, args: Any, kwargs: Any, swap: Callable[..., Any]) -> Any:
    """Ours, or else what torch.export has for it. `swap` gives that, with its arguments."""
    if function in (Tensor.__getitem__, Tensor.__setitem__):
        args = (args[0], _with_positive_steps(args[1]), *args[2:])
    takes_out = kwargs.get("out") is None or function is torch.arange
    if function in _REPLACEMENTS and takes_out:
        result = _REPLACEMENTS[function](*args, **kwargs)
        if result is not NotImplemented:
            return result
    function, args, kwargs = swap(function, args, kwargs)
    return function(*args, **kwargs)


def _number(value: Any) -> Any:
    return value.item() if torch.is_tensor(value) else value


def _is_dynamic(*tensors: Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for x in tensors for size in x.shape)


def _has_dynamic_one(*tensors: Tensor) -> bool:
    sizes = (size for x in tensors for size in x.shape if isinstance(size, torch.SymInt))
    return 1 in map(size_in_example, sizes)


def _with_positive_steps(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_with_positive_steps, index))
    if not isinstance(index, slice) or not isinstance(index.step, Tensor | torch.SymInt):
        return index
    torch._check((step := _number(index.step)) > 0)
    return slice(index.start, index.stop, step)


@_replaces(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> Any:
    if input.ndim != other.ndim or not _is_dynamic(input, other):
        return input.shape == other.shape and (input == other).all().item()
    # A branch on sizes in here would pass for an operator's, whose sides give the same values.
    surplus: Any = 0
    for axis, (a, b) in enumerate(zip(input.shape, other.shape, strict=True)):
        surplus += torch.sym_max(a, b) - torch.sym_min(a, b)
        shared = torch.arange(torch.sym_min(a, b), device=input.device)
        input, other = input.index_select(axis, shared), other.index_select(axis, shared)
    is_alike = torch.scalar_tensor(surplus, dtype=torch.int64, device=input.device) == 0
    return ((input == other).all() & is_alike).item()


@_replaces(torch.allclose, Tensor.allclose)
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@_replaces(Tensor.data.__get__)  # type: ignore[attr-defined]
def _data(x: Tensor) -> Any:
    """torch would take the result for a constant, with no memory behind it."""
    return x.detach()


@_replaces(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(x: Tensor, value: Tensor) -> Any:
    if (x.shape, x.dtype) != (value.shape, value.dtype):
        raise NotImplementedError("an assignment to .data changes a tensor's shape or dtype")
    x.detach().copy_(value.detach())


@_replaces(torch.squeeze, Tensor.squeeze)
def _squeeze(input: Tensor, dim: Any = None, *more: int) -> Any:
    """torch keeps an axis whose length follows from values, whatever that is."""
    named = range(input.ndim) if dim is None else [dim, *more] if isinstance(dim, int) else dim
    axes = sorted({axis % input.ndim for axis in named}, reverse=True) if input.ndim else []
    unknown = [axis for axis in axes if size_in_example(input.shape[axis]) is None]
    if dim is None or not unknown:
        for axis in unknown:
            markers.keep_rank(input.shape[axis])
        return NotImplemented
    for axis in axes:
        if axis not in unknown:
            input = input.squeeze(axis)
        elif input.shape[axis] == 1:
            input = input.select(axis, 0)
    return input


@_replaces(torch.squeeze_copy)
def _squeeze_copy(input: Tensor, dim: Any = None) -> Any:
    """torch's rule for it keeps a dynamic axis of 1, and that for `squeeze` is corrected."""
    if dim is None:
        return NotImplemented
    squeezed = _squeeze(input, dim)
    return (input.squeeze(dim) if squeezed is NotImplemented else squeezed).clone()


@_replaces(Tensor.__int__)
def _int(x: Tensor) -> Any:
    return int(x.long()) if x.is_floating_point() else NotImplemented


@_replaces(torch.as_tensor)
def _as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    has_symbols = any(isinstance(each, SYMBOLS) for each in pytree.tree_leaves(data))
    return torch._refs.tensor(data, dtype=dtype, device=device) if has_symbols else NotImplemented


@_replaces(F.one_hot)
def _one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    if isinstance(num_classes, int) and num_classes != -1:
        return NotImplemented
    if isinstance(num_classes, int):
        num_classes = input.max() + 1
    elif torch.is_tensor(num_classes) and input.numel():
        num_classes = torch.where(num_classes == -1, input.max() + 1, num_classes)
    torch._check((count := _number(num_classes)) >= 0)
    classes = torch.arange(count, device=input.device)
    # The lookup rejects a class that is out of range.
    return (F.embedding(input, classes[:, None]) == classes).long()


@_replaces(torch.linspace)
def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **options: Any) -> Any:
    """Eager works from the nearer end."""
    if isinstance(steps, int):
        return NotImplemented
    dtype, device = dtype or torch.get_default_dtype(), options.get("device")
    wide = torch.float32 if dtype.is_floating_point and dtype != torch.float64 else torch.float64
    torch._check((count := _number(steps)) >= 0)
    index = torch.arange(count, device=device)
    ends = (
        x if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=torch.float64)
        for x in (start, end)
    )
    first, last = (each.to(dtype).to(wide) for each in ends)
    final = torch.scalar_tensor(count - 1, dtype=torch.int64, device=device)
    step = torch.where(final > 0, (last - first) / final, 0)
    is_rising = index < ((final + 1) // 2).clamp(min=1)
    return torch.where(is_rising, first + step * index, last - step * (final - index)).to(dtype)


@_replaces(torch.arange)
def _arange(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    given = [*args, *(kwargs.pop(name) for name in ("start", "end", "step") if name in kwargs)]
    is_float = [
        isinstance(x, torch.SymFloat) or (torch.is_tensor(x) and x.is_floating_point())
        for x in given
    ]
    if not any(is_float) and (out is None or all(isinstance(x, int | float) for x in given)):
        return NotImplemented
    if out is not None:
        kwargs |= {"dtype": out.dtype, "device": out.device}
    if any(is_float):
        result = _arange_of_floats(*given, **kwargs)
    else:
        result = torch.arange(*map(_number, given), **kwargs)
    return result if out is None else _become(out, result)


def _arange_of_floats(*given: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    bounds = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    start, end, step = (
        x.double().reshape(())
        if torch.is_tensor(x)
        else torch.scalar_tensor(x, dtype=torch.float64)
        for x in bounds
    )
    dtype = dtype or torch.get_default_dtype()
    if dtype == torch.int64:
        start, end, step = start.trunc(), end.trunc(), step.trunc()
    torch._check((count := ((end - start) / step).ceil().long().item()) >= 0)
    return (start + step * torch.arange(count, device=device)).to(dtype)


def _become(out: Tensor, result: Tensor) -> Tensor:
    """`out=` resizes its tensor, which no graph can. From here on it stands for the result."""
    mode = proxy_tensor.get_proxy_mode()
    assert mode is not None
    slot = proxy_tensor.get_proxy_slot(result, mode.tracer)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        out.data = result
    proxy_tensor.set_proxy_slot(out, mode.tracer, slot)
    return out


@_replaces(torch.narrow, Tensor.narrow)
def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Any:
    if not torch.is_tensor(start):
        return NotImplemented
    torch._check((count := _number(length)) >= 0)
    first = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, first + torch.arange(count, device=input.device))


def _covariances(
    input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> Any:
    x = input if input.ndim == 2 else input.reshape(1, -1)
    factors = [each for each in (fweights, aweights) if each is not None]
    weights = functools.reduce(operator.mul, factors) if factors else None

    def weighted(values: Tensor) -> Tensor:
        return values if weights is None else values * weights

    total = (
        weights.sum() if weights is not None else torch.scalar_tensor(x.shape[1], dtype=torch.int64)
    )
    centred = x - (weighted(x).sum(1) / total)[:, None]
    lost = (
        correction * weighted(aweights).sum() / total
        if aweights is not None and correction
        else correction
    )
    return (centred @ weighted(centred).T.conj()) / (total - lost).clamp(min=0)


@_replaces(torch.cov, Tensor.cov)
def _cov(input: Tensor, **options: Any) -> Any:
    return _covariances(input, **options).squeeze()


@_replaces(torch.corrcoef, Tensor.corrcoef)
def _corrcoef(input: Tensor) -> Any:
    covariance = _covariances(input)
    if not _is_dynamic(covariance) and covariance.shape[0] == 1:
        return (covariance / covariance).squeeze()
    deviation = covariance.diagonal().sqrt()
    result = covariance / deviation[:, None] / deviation
    return NotImplemented if input.is_complex() else result.clamp(-1, 1).squeeze()


@_replaces(torch.combinations)
def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    if r < 2:
        return NotImplemented
    length = input.shape[0]
    grids = torch.meshgrid([torch.arange(length, device=input.device)] * r, indexing="ij")
    rises = (a <= b if with_replacement else a < b for a, b in itertools.pairwise(grids))
    chosen = functools.reduce(operator.and_, rises).nonzero()
    if isinstance(length, int):
        torch._check(chosen.shape[0] == math.comb(length + (r - 1) * with_replacement, r))
    return input[chosen]


@_replaces(F.ctc_loss)
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    def lengths(given: Any) -> Tensor:
        found = given if torch.is_tensor(given) else torch._refs.tensor(list(given))
        return found.reshape(-1).to(log_probs.device, torch.int64)

    is_batched, counts = log_probs.ndim == 3, lengths(target_lengths)
    x = log_probs if is_batched else log_probs[:, None]
    if targets.ndim == 1:
        # All targets in a row. The appended blank is what an empty one reads.
        torch._check((longest := counts.max().item()) >= 0)
        starts = (counts.cumsum(0) - counts)[:, None]
        positions = starts + torch.arange(longest, device=x.device)
        targets = F.pad(targets, (0, 1), value=blank)[positions.clamp(max=targets.shape[0])]
    losses = operators.ctc_losses(x, targets.long(), lengths(input_lengths), counts, blank)
    if zero_infinity:
        losses = losses.masked_fill(losses == math.inf, 0)
    if reduction == "none":
        return losses if is_batched else losses[0]
    return (losses / counts.clamp(min=1)).mean() if reduction == "mean" else losses.sum()


def _broadcast(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """`expand`, which torch's own kernels use, takes a dynamic axis of 1 for a longer one."""
    return torch.where(x.new_ones(shape, dtype=torch.bool), x, x)


@_replaces(F.cosine_similarity, torch.cosine_similarity)
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    if not _has_dynamic_one(x1, x2):
        return NotImplemented
    both = x1 + x2

    def unit(x: Tensor) -> Tensor:
        x = _broadcast(x.to(both.dtype), both.shape)
        return x / torch.linalg.vector_norm(x, dim=dim, keepdim=True).clamp(min=eps)

    return (unit(x1) * unit(x2)).sum(dim)


@_replaces(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None or not _has_dynamic_one(input, indices):
        return NotImplemented

    def beside(x: Tensor, other: Tensor) -> Tensor:
        return _broadcast(x, [1 if a == dim % x.ndim else n for a, n in enumerate(other.shape)])

    return beside(input, indices).gather(dim, beside(indices, input) % input.shape[dim])


@_replaces(getattr(F, "linear_cross_entropy", None))
def _linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Any:
    """The options only save memory, by an operator that has no translation."""
    return F.linear_cross_entropy(*args, **kwargs)  # type: ignore[attr-defined, unused-ignore]


@_replaces(torch.conv_tbc)
def _conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Any:
    """torch's kernel would fix each dynamic axis, and so would the next one."""
    if not _is_dynamic(input):
        return NotImplemented
    # Padded apart, since conv1d refuses a length of 0 and this operator doesn't.
    steps = F.pad(input.permute(1, 2, 0), (pad, pad))
    return F.conv1d(steps, weight.permute(2, 1, 0), bias).permute(2, 0, 1)


@_replaces(torch._convolution)
def _convolution(*args: Any, **_: Any) -> Any:
    return (
        torch.convolution(*args[:9]) if len(args) >= 9 and _is_dynamic(args[0]) else NotImplemented
    )


@_replaces(F.conv1d, F.conv2d, F.conv3d)
def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """The "same" padding follows from the kernel's lengths, and Conv takes plain numbers."""
    lengths = weight.shape[2:]
    if padding != "same" or all(isinstance(each, int) for each in lengths):
        return NotImplemented
    gaps = [dilation] if isinstance(dilation, int) else list(dilation)
    widths: list[Any] = []
    for length, gap in zip(lengths, itertools.cycle(gaps)):
        total = gap * (length - 1)
        widths = [total // 2, total - total // 2, *widths]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(lengths) - 1]
    return convolve(F.pad(input, widths), weight, bias, stride, 0, dilation, groups)


@_replaces(F.pad)
def _pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    """Circular padding that crops too. What is cropped doesn't wrap around."""
    crops = any(isinstance(width, int) and width < 0 for width in pad)
    if mode != "circular" or not crops or not _is_dynamic(input):
        return NotImplemented
    cropped = F.pad(input, [torch.sym_min(width, 0) for width in pad])
    return F.pad(cropped, [torch.sym_max(width, 0) for width in pad], mode)


@_replaces(torch._C._nn.pad_sequence)
def _pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Any:
    if not _is_dynamic(*sequences) or padding_side not in ("left", "right"):
        return NotImplemented
    first, longest = sequences[0], functools.reduce(torch.sym_max, (x.shape[0] for x in sequences))

    def padded(x: Tensor) -> Tensor:
        torch._check((missing := longest - x.shape[0]) >= 0)
        rest = first.shape[1:]
        parts = x.to(first.dtype).expand(-1, *rest), first.new_full((missing, *rest), padding_value)
        return torch.cat(parts if padding_side == "right" else parts[::-1])

    return torch.stack(list(map(padded, sequences)), 0 if batch_first else 1)


@_replaces(torch.istft, Tensor.istft)
def _istft(*args: Any, **kwargs: Any) -> Any:
    """The operator takes its length as a plain number, and its decomposition doesn't."""
    length = kwargs.get("length", args[8] if len(args) > 8 else None)
    is_open = isinstance(length, Tensor | torch.SymInt)
    if not is_open:
        return NotImplemented
    names = (
        "input",
        "n_fft",
        "hop_length",
        "win_length",
        "window",
        "center",
        "normalized",
        "onesided",
        "length",
        "return_complex",
    )
    given = dict(zip(names, args, strict=False)) | kwargs
    start = given["n_fft"] // 2 if given.get("center", True) else 0
    given.update(center=False, length=None)
    whole = torch._refs.istft(**given)
    torch._check((length := _number(length)) >= 0)
    return F.pad(whole, (-start, start + length - whole.shape[-1]))


@_replaces(torch.unbind, Tensor.unbind)
def _unbind(input: Tensor, dim: int = 0) -> Any:
    """Also behind `for row in x`. Inside the operator, its length could get no answer."""
    if not input.ndim or size_in_example(input.shape[dim]) is not None:
        return NotImplemented
    return tuple(input.select(dim, index) for index in range(input.shape[dim]))
