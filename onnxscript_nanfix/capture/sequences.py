"""Packed sequences and the recurrent layers that take them, on padded tensors and their lengths.

A packed tensor is computed too, for a model that reads it. Most don't, and its nodes are dropped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from onnxscript_nanfix.capture import operators

# The attributes that tie `data` to its padded form, and `batch_sizes` to its layout.
_PADDED, _LAYOUT = "_nanfix_padded", "_nanfix_layout"
# ONNX's order of the gates, as positions in torch's.
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}


@dataclasses.dataclass(frozen=True)
class _Layout:
    lengths: Tensor
    # [steps, batch]: whether a position is part of its sequence.
    inside: Tensor

    @classmethod
    def of(cls, batch_sizes: Tensor, device: torch.device) -> _Layout:
        if (known := vars(batch_sizes).get(_LAYOUT)) is not None:
            return known
        torch._check((batch := batch_sizes[0].item()) >= 1)
        inside = (torch.arange(batch) < batch_sizes[:, None]).to(device)
        return cls(inside.sum(0), inside)

    def packed(self, padded: Tensor) -> Tensor:
        data = padded[self.inside]
        vars(data)[_PADDED] = padded.clone(), data._version
        return data

    def padded(self, data: Tensor) -> Tensor:
        """What lies outside the sequences can be anything."""
        known, version = vars(data).get(_PADDED, (None, None))
        if version == data._version:
            return known
        blank = data.new_zeros(*self.inside.shape, *data.shape[1:])
        return blank.index_put((self.inside,), data)


def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = input.transpose(0, 1) if batch_first else input
    inside = torch.arange(x.shape[0])[:, None] < lengths
    longest = lengths.max().item()
    torch._check(longest >= 1)
    torch._check(longest <= x.shape[0])
    batch_sizes, layout = (
        inside.sum(1)[:longest],
        _Layout(lengths.to(x.device), inside.to(x.device)),
    )
    vars(batch_sizes)[_LAYOUT] = layout
    return layout.packed(x), batch_sizes


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: Any, total_length: Any
) -> tuple[Tensor, Tensor]:
    layout = _Layout.of(batch_sizes, data.device)
    x = layout.padded(data)
    x = x.masked_fill(~layout.inside.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), padding_value)
    missing = torch.sym_max(total_length - x.shape[0], 0)
    x = F.pad(x, [0, 0] * (x.ndim - 1) + [0, missing], value=padding_value).narrow(
        0, 0, total_length
    )
    return x.transpose(0, 1) if batch_first else x, layout.lengths.cpu().clone()


def _weights(module: nn.RNNBase, kind: str, suffix: str) -> Tensor:
    order = _GATES[module.mode]
    gates = getattr(module, f"{kind}_{suffix}").chunk(len(order))
    return torch.cat([gates[position] for position in order])


def _operands(module: nn.RNNBase, suffixes: list[str]) -> list[Any]:
    """W, R and B of an ONNX node."""

    def stacked(kind: str) -> Tensor:
        return torch.stack([_weights(module, kind, suffix) for suffix in suffixes])

    bias = torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1) if module.bias else None
    return [stacked("weight_ih"), stacked("weight_hh"), bias]


def _projected(
    module: nn.RNNBase, suffix: str, x: Tensor, lengths: Tensor | None, h: Any, c: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """One direction. The node keeps the state before its projection, which goes into R.

    No such state stands for the initial one, so that enters as features of the first step.
    """
    (w, r, b), projection = _operands(module, [suffix]), getattr(module, f"weight_hr_{suffix}")
    direction = "reverse" if suffix.endswith("_reverse") else "forward"
    if h is not None:
        last = (x.shape[0] if lengths is None else lengths) - 1
        is_first = torch.arange(x.shape[0], device=x.device)[:, None] == (
            last if direction == "reverse" else 0
        )
        x, w = torch.cat([x, torch.where(is_first[..., None], h, 0)], 2), torch.cat([w, r], 2)
    y, h, c = operators.recurrent(x, w, r @ projection, b, lengths, None, c, "LSTM", direction)
    return y @ projection.T, h @ projection.T, c


def _layer(
    module: nn.RNNBase, number: int, x: Tensor, lengths: Tensor | None, state: list[Any]
) -> tuple[Tensor, Tensor, Tensor]:
    suffixes = [f"l{number}", f"l{number}_reverse"][: 1 + module.bidirectional]

    def initial(start: int, count: int) -> list[Any]:
        first = number * len(suffixes) + start
        return [None if each is None else each[first : first + count] for each in state]

    if module.proj_size:
        sides = [_projected(module, s, x, lengths, *initial(n, 1)) for n, s in enumerate(suffixes)]
        y, h, c = zip(*sides, strict=True)
        return torch.cat(y, 1), torch.cat(h), torch.cat(c)
    direction = "bidirectional" if module.bidirectional else "forward"
    operands = [*_operands(module, suffixes), lengths, *initial(0, len(suffixes))]
    return operators.recurrent(x, *operands, module.mode, direction)


def _layers(module: nn.RNNBase, x: Tensor, lengths: Tensor | None, hx: Any) -> tuple[Tensor, Any]:
    """On [steps, batch, features]."""
    is_lstm, lasts = module.mode == "LSTM", []
    state = list(hx) if is_lstm and hx is not None else [hx, None]
    for number in range(module.num_layers):
        if number and module.training:
            x = F.dropout(x, module.dropout)
        y, *last = _layer(module, number, x, lengths, state)
        x = y.transpose(1, 2).flatten(2)
        lasts.append(last)
    h, c = (torch.cat(each) for each in zip(*lasts, strict=True))
    return x, (h, c) if is_lstm else h


def _on_state(function: Callable[[Tensor], Tensor], hx: Any) -> Any:
    if hx is None or torch.is_tensor(hx):
        return hx if hx is None else function(hx)
    return tuple(map(function, hx))


def recurrent(forward: Callable[..., Any], self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """Takes over what torch can't capture as one operator."""
    if isinstance(input, PackedSequence):
        layout = _Layout.of(input.batch_sizes, input.data.device)
        hx = hx if hx is None else self.permute_hidden(hx, input.sorted_indices)
        y, last = _layers(self, layout.padded(input.data), layout.lengths, hx)
        output = PackedSequence(layout.packed(y), *input[1:])
        return output, self.permute_hidden(last, input.unsorted_indices)
    is_batched = input.ndim == 3
    steps = input.shape[int(self.batch_first and is_batched)]
    is_unrolled = isinstance(self, nn.RNN) and isinstance(steps, torch.SymInt)
    if not (self.proj_size or is_unrolled):
        return forward(self, input, hx)
    if not is_batched:
        y, last = _layers(self, input[:, None], None, _on_state(lambda x: x[:, None], hx))
        return y[:, 0], _on_state(lambda x: x[:, 0], last)
    y, last = _layers(self, input.transpose(0, 1) if self.batch_first else input, None, hx)
    return y.transpose(0, 1) if self.batch_first else y, last


FORWARDS: dict[type[nn.Module], Any] = dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), recurrent)
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch._pack_padded_sequence: _pack,
    torch._pad_packed_sequence: _pad,
}
