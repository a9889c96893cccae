"""Replaying a graph in parts, to tell a node's own error from an inherited one."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir


def _find(model: ir.Model, dtypes: Mapping[str, ir.DataType | None]) -> list[ir.Value]:
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for name, dtype in dtypes.items():
        if values[name].dtype is None and dtype is not None:
            values[name].dtype = dtype
    return [values[name] for name in dtypes]


def exposing(model: ir.Model, dtypes: Mapping[str, ir.DataType | None]) -> ir.Model:
    """A copy with these values as further outputs."""
    model = model.clone()
    model.graph.outputs.extend(
        [each for each in _find(model, dtypes) if not each.is_graph_output()]
    )
    return model


def cut(
    model: ir.Model, dtypes: Mapping[str, ir.DataType], *, shaped: bool
) -> tuple[ir.Model, dict[str, str]]:
    """A copy whose outputs are these values, and in which their readers take new inputs instead.

    Also gives, for each new input, the value that it stands for. With `shaped` it has that value's
    declared shape, which a compiler needs and which may be stale.
    """
    model, fed = model.clone(), {}
    values = _find(model, dtypes)
    for name, value in zip(dtypes, values, strict=True):
        if value.uses() and value.dtype == dtypes[name]:
            given = ir.Value(
                name=f"given:{name}", type=value.type, shape=value.shape if shaped else None
            )
            for reader, position in tuple(value.uses()):
                reader.replace_input_with(position, given)
            model.graph.inputs.append(given)
            fed[str(given.name)] = name
    model.graph.outputs.clear()
    model.graph.outputs.extend(values)
    return model, fed
