"""The inputs of an ONNX model: holding the user's to its signature, or making some up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing.comparer import is_float
from onnxscript_nanfix.runtimes import Feeds, misfit

Labelled = dict[str, Feeds]
_LENGTH, _SIDE = 16, 64
# Scales and offsets for inputs that may fill an output which is empty, as a detector's is.
FILLING = ((3, 0), (0.25, 0.5), (10, 0), (1, 3), (1, -3), (64, 128), (30, 0), (1, 10), (1000, 0))


def required(model: ir.Model) -> dict[str, ir.Value]:
    return {str(each.name): each for each in model.graph.inputs if not each.is_initializer()}


def _fitted(label: str, given: Any, model: ir.Model) -> Feeds:
    wanted, known = required(model), {each.name: each for each in model.graph.inputs}
    if not isinstance(given, Mapping):
        arrays = list(given) if isinstance(given, list | tuple) else [given]
        if len(arrays) != len(wanted):
            raise ValueError(
                f"{label} has {len(arrays)} arrays, but the model takes {list(wanted)}."
            )
        given = dict(zip(wanted, arrays, strict=True))
    if not wanted.keys() <= given.keys() <= known.keys():
        raise ValueError(
            f"{label} has the inputs {list(given)}, but the model takes {list(wanted)}."
        )
    feeds = {name: np.asarray(array) for name, array in given.items()}
    for name, array in feeds.items():
        if problem := misfit(array, known[name]):
            raise ValueError(f"{label}: {name!r} {problem}.")
    return feeds


def fitted(inputs: Mapping[str, Any], model: ir.Model) -> Labelled:
    return {label: _fitted(label, given, model) for label, given in inputs.items()}


def labelled(inputs: Iterable[Any] | Mapping[str, Any] | None) -> dict[str, Any]:
    """A list of inputs, or one alone, each with a label."""
    given = [inputs] if isinstance(inputs, Mapping | np.ndarray) else list(inputs or ())
    return {f"inputs[{position}]": each for position, each in enumerate(given)}


def refuse_nan(inputs: Labelled) -> None:
    for label, feeds in inputs.items():
        for name, array in feeds.items():
            if is_float(array) and np.isnan(array).any():
                raise ValueError(f"{label}: {name!r} holds a NaN, so it can't serve to calibrate.")


def _rows_indexed_by(value: ir.Value) -> int | None:
    """The length of the shortest table that a value picks rows from."""
    lengths = []
    for node, position in value.uses():
        table = node.inputs[0]
        if (
            node.op_type == "Gather"
            and position == 1
            and table
            and table.is_initializer()
            and table.shape
        ):
            lengths.append(table.shape.numpy()[node.attributes.get_int("axis", 0)])
        elif node.op_type in ("Cast", "Reshape", "Unsqueeze", "Identity") and position == 0:
            lengths += filter(None, [_rows_indexed_by(node.outputs[0])])
    return min(lengths, default=None)


def made_up(model: ir.Model, scale: float = 1, offset: float = 0) -> Feeds:
    """Normal noise, masks of ones, and indices within their tables."""
    random, feeds, named = np.random.default_rng(0), {}, dict[str, int]()
    for name, value in required(model).items():
        if (
            not isinstance(value.type, ir.TensorType)
            or value.shape is None
            or value.dtype == ir.DataType.STRING
        ):
            raise ValueError(
                f"No input can be made up for {name!r}, whose type is {value.type}. Give one."
            )
        sizes = [1, *[_SIDE if len(value.shape) == 4 else _LENGTH] * len(value.shape)]
        shape = [
            dim
            if isinstance(dim, int) and dim >= 0
            else size
            if isinstance(dim, int) or dim.value is None
            else named.setdefault(dim.value, size)
            for dim, size in zip(value.shape, sizes[len(value.shape) == 1 :], strict=False)
        ]
        array: Any = np.ones(shape)
        if value.type.dtype.is_floating_point() and "mask" not in name.lower():
            array = random.normal(offset, scale, shape)
        elif rows := _rows_indexed_by(value):
            array = random.integers(rows, size=shape)
        feeds[name] = np.asarray(array).astype(value.type.dtype.numpy())
    return feeds
