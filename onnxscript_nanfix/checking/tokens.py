"""The example with other token ids in it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from onnxscript_nanfix.capture import eager
from onnxscript_nanfix.capture.calls import intercepting, named_arguments, packet_name
from onnxscript_nanfix.capture.inputs import Call

_LOOKUPS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only", "embedding_bag")


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    size: int
    padding: frozenset[int]


def vocabularies(model: torch.nn.Module, example: Call) -> dict[int, Vocabulary]:
    """By the position of each input that an embedding looks up, whole or in part."""
    integers = {
        position: x
        for position, x in enumerate(example.leaves)
        if torch.is_tensor(x) and x.dtype in (torch.int32, torch.int64) and x.numel()
    }
    found: dict[int, Vocabulary] = {}
    config = getattr(model, "config", None)
    padding = {each for each in [getattr(config, "pad_token_id", None)] if isinstance(each, int)}

    def note(operator: Any, args: Any, kwargs: Any) -> Any:
        if packet_name(operator) in _LOOKUPS:
            given = named_arguments(operator, args, kwargs)
            looked_up, size = given["indices"].unique().long(), len(given["weight"])
            own = {
                n for n in (given.get("padding_idx"), *padding) if n is not None and 0 <= n < size
            }
            for position, x in integers.items():
                values = x.unique().long()
                is_most = 2 * len(looked_up) > len(values)
                if position not in found and is_most and torch.isin(looked_up, values).all():
                    found[position] = Vocabulary(size, frozenset(own))
        return operator(*args, **kwargs)

    if integers:
        with contextlib.suppress(Exception), intercepting(note):
            eager.run(model, example, 0)
    return found


def variants(
    name: str, x: torch.Tensor, vocabulary: Vocabulary, generator: torch.Generator
) -> Iterator[tuple[str, str, torch.Tensor]]:
    """The kind, the label and the tensor of each. 0 pads by custom, also where nothing says so."""
    for token in sorted({0, *vocabulary.padding}):
        row = x.clone(memory_format=torch.contiguous_format)
        row[(-1,) * (x.dim() - 1)] = token
        yield "padding", f"{name} with a row of token {token}", row
        if x.dim() and x.shape[-1] > 1:
            right = x.clone(memory_format=torch.contiguous_format)
            right[..., x.shape[-1] // 2 :] = token
            yield "padding", f"{name} padded with token {token}", right
    others = torch.randint(vocabulary.size, x.shape, generator=generator).to(x)
    others.view(-1)[-1] = vocabulary.size - 1
    yield "tokens", f"{name} with other tokens", others
