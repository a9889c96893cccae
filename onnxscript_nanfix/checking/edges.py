"""The example with awkward values in it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from onnxscript_nanfix.capture import eager
from onnxscript_nanfix.capture.inputs import Call, mask_values
from onnxscript_nanfix.checking import tokens
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.tokens import Vocabulary
from onnxscript_nanfix.comparing.comparer import has_numbers
from onnxscript_nanfix.comparing.feeding import FILLING

KINDS = ("zeros", "magnitudes", "nan", "inf", "padding", "tokens", "shapes")
_FILLED = 3
# The kind, the label and the tensor.
_Variant = tuple[str, str, torch.Tensor]


def _filled(x: torch.Tensor, where: Any, value: float) -> torch.Tensor:
    result = x.detach().clone(memory_format=torch.contiguous_format)
    result[where] = value
    return result


def _paddings(name: str, x: torch.Tensor, value: float) -> Iterator[_Variant]:
    if x.dim() > 0:
        row = (-1,) * (x.dim() - 1)
        yield "padding", f"{name} with an all-padding row ({value})", _filled(x, row, value)
        if x.shape[-1] > 1:
            left = (*row[:1], ..., slice(x.shape[-1] // 2))
            yield "padding", f"{name} with left padding ({value})", _filled(x, left, value)


def _edges(name: str, x: torch.Tensor, generator: torch.Generator) -> Iterator[_Variant]:
    if x.dim() > 1:
        yield "zeros", f"{name} with a zero row", _filled(x, (0,) * (x.dim() - 1), 0)
    if x.dim() > 2:
        yield "zeros", f"{name} with a zero sample", _filled(x, 0, 0)
    yield "zeros", f"{name} all zeros", _filled(x, ..., 0)

    largest = torch.finfo(x.dtype).max
    for factor in (100, -100, 1e4, 1e-4, 1e-9):
        scaled = (x.detach().double() * factor).clamp(-largest, largest).to(x.dtype)
        yield "magnitudes", f"{name} times {factor:g}", scaled

    anywhere = int(torch.randint(x.numel(), (), generator=generator))
    for value in (math.nan, math.inf, -math.inf):
        for flat in sorted({0, x.numel() // 2, x.numel() - 1, anywhere}):
            index = tuple(int(i) for i in torch.unravel_index(torch.tensor(flat), x.shape))
            yield str(abs(value)), f"{name} with {value} at {list(index)}", _filled(x, index, value)


def edge_calls(
    example: Call, candidate: Candidate, vocabularies: Mapping[int, Vocabulary], seed: int
) -> Iterator[Call]:
    """The example with one input at a time made awkward. Indices stay as they are."""
    generator = torch.Generator().manual_seed(seed)
    signals = {}
    for position, (name, x) in enumerate(zip(candidate.labels, example.leaves, strict=True)):
        if not torch.is_tensor(x) or x.numel() == 0 or x.is_complex():
            continue
        paddings = mask_values(candidate.hints[position], x)
        variants = [each for value in paddings for each in _paddings(name, x, value)]
        if x.is_floating_point() and not variants:
            signals[position] = torch.zeros_like(x)
            variants = list(_edges(name, x, generator))
        elif position in vocabularies and not variants:
            variants = list(tokens.variants(name, x, vocabularies[position], generator))
        for kind, label, variant in variants:
            call = example.with_leaves(label, {position: variant})
            yield dataclasses.replace(call, kind=kind)
    if len(signals) > 1:
        yield dataclasses.replace(example.with_leaves("all inputs zero", signals), kind="zeros")


def filling_calls(model: torch.nn.Module, example: Call, candidate: Candidate) -> Iterator[Call]:
    """If the example leaves an output empty, as a detector's may be, a few inputs that fill it."""

    def filled(call: Call) -> int:
        try:
            return sum(map(has_numbers, eager.run(model, call, candidate.output_count)))
        except Exception:
            return 0

    def tries() -> Iterator[Call]:
        generator = torch.Generator().manual_seed(0)
        for scale, offset in FILLING:
            drawn = {
                position: (torch.randn(x.shape, generator=generator) * scale + offset).to(x)
                for position, x in enumerate(example.leaves)
                if torch.is_tensor(x) and x.is_floating_point()
                if not mask_values(candidate.hints[position], x)
            }
            call = example.with_leaves(f"noise of {offset:g} ± {scale:g}", drawn)
            yield dataclasses.replace(call, kind="magnitudes")

    if (usual := filled(example)) < candidate.output_count:
        yield from itertools.islice((call for call in tries() if filled(call) > usual), _FILLED)


def is_finite(call: Call) -> bool:
    return all(bool(x.isfinite().all()) for x in call.leaves if torch.is_tensor(x))


def unvaried(example: Call, candidate: Candidate, vocabularies: Collection[int]) -> list[str]:
    """The inputs whose values `edge_calls` leaves as they are."""
    return [
        candidate.labels[position]
        for position, x in enumerate(example.leaves)
        if torch.is_tensor(x) and position not in vocabularies
        if x.is_complex()
        or not (x.is_floating_point() or mask_values(candidate.hints[position], x))
    ]
