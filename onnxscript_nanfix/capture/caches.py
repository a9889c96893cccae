"""The caches of transformers as inputs and outputs. It is never imported unless the user has."""

from __future__ import annotations

import contextlib
import copy
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from onnxscript_nanfix.capture.calls import pytree

# What runners such as Optimum and Transformers.js call a cache's tensors.
PAST, PRESENT = "past_key_values", "present"
_PARTS = {"self_attention_cache": "decoder.", "cross_attention_cache": "encoder."}
_TENSORS = {"keys": "key", "values": "value"}


def _library() -> Any:
    return sys.modules.get("transformers.cache_utils")


def register(model: Any) -> None:
    """Have transformers tell torch how to take its caches apart."""
    if _library() is not None:
        # An older one has no exporter, and torch then names the type that it doesn't know.
        with contextlib.suppress(ImportError):
            exporter = importlib.import_module("transformers.exporters.exporter_dynamo")
            exporter.register_cache_pytrees_for_model(model)


def is_cache(value: Any) -> bool:
    return _library() is not None and isinstance(value, _library().Cache)


def among(tree: Any) -> list[Any]:
    return list(filter(is_cache, pytree.tree_leaves(tree, is_leaf=is_cache)))


def _parts(cache: Any) -> dict[str, Any]:
    found = {label: getattr(cache, name) for name, label in _PARTS.items() if hasattr(cache, name)}
    return found or {"": cache}


def _labelled(cache: Any) -> Iterator[tuple[int, str]]:
    for part, own in _parts(cache).items():
        for number, layer in enumerate(own.layers):
            for attribute, value in vars(layer).items():
                label = f"{number}.{part}{_TENSORS.get(attribute, attribute.lstrip('_'))}"
                leaves = pytree.tree_leaves(value)
                for position, leaf in enumerate(leaves):
                    yield id(leaf), label if len(leaves) == 1 else f"{label}.{position}"


def names(tree: Any, prefix: str) -> dict[int, str]:
    """By the position of a leaf, such as "present.0.key". Only if the tree has one cache."""
    if len(among(tree)) != 1:
        return {}
    leaves, structure = pytree.tree_flatten(tree)
    # One tensor may stand in two places.
    leaves = [torch.empty(0) for _ in leaves]
    labels = dict(_labelled(*among(pytree.tree_unflatten(leaves, structure))))
    return {n: f"{prefix}.{labels[id(x)]}" for n, x in enumerate(leaves) if id(x) in labels}


def _whole(layer: Any) -> Any:
    """A layer that counts its tokens in Python would have the example's count in the file.

    The model's own mask hides what has left a sliding window, so a plain layer serves as well.
    """
    count = getattr(layer, "cumulative_length_int", getattr(layer, "cumulative_length", None))
    if not isinstance(count, int):
        return layer
    is_sliding = type(layer) is _library().DynamicSlidingWindowLayer
    if not is_sliding or (count and count != layer.keys.shape[-2]):
        raise ValueError(
            f"The cache's {type(layer).__name__} counts its tokens in Python, which an ONNX model "
            "can't. Fill a plain DynamicCache(), without a config, for the example."
        )
    plain = _library().DynamicLayer()
    if count:
        plain.update(layer.keys, layer.values)
    return plain


def as_input(cache: Any) -> Any:
    """A copy that shares the tensors, and whose lengths are those of its tensors."""
    cache = pytree.tree_map(lambda leaf: leaf, cache)
    for own in _parts(cache).values():
        own.layers = list(map(_whole, own.layers))
    return cache


def _is_unused(layer: Any) -> bool:
    """A layer may have its counters before it has any other tensor."""
    return not any(torch.is_tensor(x) and x.ndim for x in pytree.tree_leaves(vars(layer)))


def _decoder(cache: Any) -> Any:
    return next(iter(_parts(cache).values()))


def is_blank(cache: Any) -> bool:
    return all(map(_is_unused, _decoder(cache).layers))


def _emptied(layer: Any) -> Any:
    """Keys and values that grow have no tokens, and all that is of a fixed size is 0."""
    empty = copy.copy(layer)
    vars(empty).update(pytree.tree_map_only(torch.Tensor, torch.zeros_like, vars(layer)))
    if isinstance(layer, _library().DynamicLayer) and layer.is_initialized:
        empty.keys, empty.values = (x[..., :0, :].clone() for x in (layer.keys, layer.values))
    return empty


def shaped_like(cache: Any, filled: Any) -> Any:
    """If it is blank, with the tensors that a filled one has. An encoder's part stays as it is."""
    if not is_blank(cache):
        return cache
    shaped = pytree.tree_map(lambda leaf: leaf, cache)
    _decoder(shaped).layers = list(map(_emptied, _decoder(as_input(filled)).layers))
    return shaped


def spread(cache: Any, axes: dict[int, Any]) -> list[Any]:
    """The `dynamic_shapes` of all its tensors from those of one. An encoder's length is its own."""
    labels, found = names(cache, PAST), list[Any]()
    for position, x in enumerate(pytree.tree_leaves(cache)):
        label = labels.get(position, "")
        is_sequence = label.endswith((".key", ".value"))
        own = {a % x.ndim: spec for a, spec in axes.items() if is_sequence or (a == 0 and x.ndim)}
        if ".encoder." in label and own.get(x.ndim - 2) is not None:
            own[x.ndim - 2] = torch.export.Dim.AUTO
        found.append(own or None)
    return found


def interface(program: torch.export.ExportedProgram) -> list[dict[int, str]]:
    """Names for some of the leaves of the inputs and of the outputs, if there is a cache.

    Beside a cache, the entries of a dict such as a ModelOutput go by their keys, as "logits" does.
    """
    specs = program.call_spec.in_spec, program.call_spec.out_spec
    if _library() is None or None in specs:
        return [{}, {}]
    given, returned = (
        pytree.tree_unflatten([torch.empty(0) for _ in range(spec.num_leaves)], spec)
        for spec in specs
    )
    outputs = names(returned, PRESENT)
    if outputs and isinstance(returned, dict):
        keys = {id(value): key for key, value in returned.items()}
        leaves = enumerate(pytree.tree_leaves(returned))
        outputs |= {position: keys[id(leaf)] for position, leaf in leaves if id(leaf) in keys}
    return [names(given, PAST), outputs]
