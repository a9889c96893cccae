"""The inputs of an ONNX model: making some up, and saying which one doesn't run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.comparing import parts
from onnxscript_nanfix.comparing.comparer import is_float
from onnxscript_nanfix.runtimes import Feeds, Runtime

Labelled = dict[str, Feeds]
MADE_UP = "an input made up from the signature"
_LENGTH, _SIDE = 16, 64
# Scales and offsets for inputs that may fill an output which is empty, as a detector's is.
FILLING = ((3, 0), (0.25, 0.5), (10, 0), (1, 3), (1, -3), (64, 128), (30, 0), (1, 10), (1000, 0))


def required(model: ir.Model) -> dict[str, ir.Value]:
    return {str(each.name): each for each in model.graph.inputs if not each.is_initializer()}


def in_the_types_of(model: ir.Model, feeds: Feeds) -> Feeds:
    """Those of another form of the model."""
    known = {value.name: value for value in model.graph.inputs}
    return {name: parts.fitting(array, known[name]) for name, array in feeds.items()}


@contextlib.contextmanager
def explaining_failures(model: ir.Model, inputs: Labelled, runtime: Runtime) -> Iterator[None]:
    """If the work fails since the model doesn't run on an input, name that input."""
    try:
        yield
    except Exception:
        run = runtime.load(model)
        for label, feeds in inputs.items():
            try:
                run(feeds)
            except Exception as error:
                advice = " Give real ones, as inputs or with --inputs." * (label == MADE_UP)
                cause = first_line(error).rpartition("Status Message: ")[2]
                raise ValueError(
                    f"The model doesn't run on {label}.{advice} The runtime says: {cause}"
                ) from error
        raise


def refuse_nan(inputs: Labelled) -> None:
    for label, feeds in inputs.items():
        for name, array in feeds.items():
            if isinstance(array, np.ndarray) and is_float(array) and np.isnan(array).any():
                raise ValueError(f"{label}: {name!r} holds a NaN, so it can't serve to calibrate.")


def _rows_indexed_by(value: ir.Value) -> int | None:
    """The length of the shortest table that a value picks rows from."""
    lengths, pending = [], list(value.uses())
    while pending:
        node, position = pending.pop()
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
            pending += node.outputs[0].uses()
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
