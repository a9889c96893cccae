"""One side of a comparison: a model on a runtime, with one input."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import parts
from onnxscript_nanfix.comparing.comparer import BOUNDS, Tolerance
from onnxscript_nanfix.graphs.typing import float_dtype, reads, subgraphs
from onnxscript_nanfix.runtimes import Feeds, Runtime

Values = Mapping[str, Any]

_IN_MEMORY, _SMALL, _ALIGNMENT = 1 << 28, 1 << 16, 64
SATURATING = {"Sigmoid", "Softmax", "HardSigmoid"}
# What probabilities stay probabilities through.
_HANDING_ON = set(
    """Cast Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Slice Split Gather Mul
    GatherElements GatherND ReduceMax MaxPool TopK Resize Where QuantizeLinear DequantizeLinear
    ZipMap""".split()
)


def _kept(stream: Iterable[tuple[int, str, Any]]) -> dict[str, Any]:
    """By name. What would not fit into memory is mapped from a temporary file."""
    found, places, size = {}, {}, 0
    with tempfile.TemporaryFile() as file:
        for _, name, value in stream:
            is_large = getattr(value, "nbytes", 0) > _SMALL and value.dtype != object
            size += value.nbytes if is_large else 0
            if is_large and size > _IN_MEMORY:
                places[name] = (value.shape, value.dtype, file.tell())
                file.write(value.tobytes() + bytes(-value.nbytes % _ALIGNMENT))
            else:
                found[name] = value
        file.flush()
        memory = np.memmap(file, mode="r") if places else None
    for name, (shape, dtype, offset) in places.items():
        found[name] = np.ndarray(shape, dtype, memory, offset)
    return found


def as_array(output: Any) -> np.ndarray:
    """With the tensors of a sequence, or the values of maps, in one."""
    if isinstance(output, dict):
        return np.array(list(output.values()))
    if not isinstance(output, list):
        return np.asarray([] if output is None else output)
    arrays = list(map(as_array, output))
    if len({each.shape for each in arrays}) > 1:
        return np.concatenate([each.ravel() for each in arrays])
    return np.array(arrays)


def results_of(model: ir.Model, feeds: Sequence[Feeds], runtime: Runtime) -> list[list[Any]]:
    """For each input, the outputs as the runtime gives them."""
    names = [str(value.name) for value in model.graph.outputs]
    stream = parts.watch(model, feeds, runtime, names, in_one_piece=True) if feeds else ()
    found = {(position, name): value for position, name, value in stream}
    return [[found[position, name] for name in names] for position in range(len(feeds))]


def outputs_of(model: ir.Model, feeds: Sequence[Feeds], runtime: Runtime) -> list[list[np.ndarray]]:
    return [list(map(as_array, each)) for each in results_of(model, feeds, runtime)]


@dataclasses.dataclass(frozen=True, eq=False)
class Side:
    model: ir.Model
    runtime: Runtime
    feeds: Feeds
    # Values that are taken from the other side in every run.
    pinned: Values = dataclasses.field(default_factory=dict)

    @property
    def output_names(self) -> list[str]:
        return [str(value.name) for value in self.model.graph.outputs]

    @functools.cached_property
    def by_name(self) -> dict[str, ir.Value]:
        return ir.convenience.create_value_mapping(self.model.graph, include_subgraphs=False)

    def values(
        self, names: Collection[str], given: Values | None = None, *, in_one_piece: bool = False
    ) -> dict[str, Any]:
        """What the model computes for these, while the readers of the `given` get those."""
        given, run = {**(given or {}), **self.pinned}, (self.model, [self.feeds], self.runtime)
        return _kept(parts.watch(*run, names, given, in_one_piece=in_one_piece))

    def planted(
        self, names: Sequence[str], given: Values, exposed: Collection[str] = ()
    ) -> list[Any]:
        """These values in a run that has the `given` in place of its own."""
        given = {**given, **self.pinned}
        wanted = {*exposed, *(name for name in names if name not in given)}
        found = self.values(wanted, given, in_one_piece=True) | given
        return [found[name] for name in names]

    def outputs(
        self, given: Values | None = None, exposed: Collection[str] = ()
    ) -> list[np.ndarray]:
        """A runtime can't fuse a value away that is `exposed`."""
        return list(map(as_array, self.planted(self.output_names, given or {}, exposed)))

    @functools.cached_property
    def trace(self) -> dict[str, np.ndarray]:
        """Every tensor that a node computes, in their order."""
        names = parts.tensors_of(self.model)
        found = self.values(names) | dict(self.pinned)
        return {name: found[name] for name in names if isinstance(found[name], np.ndarray)}

    def known(self, value: ir.Value) -> Any:
        """A value of the trace, an input or a constant. None for any other."""
        for values in (self.trace, self.feeds):
            if value.name in values:
                return values[str(value.name)]
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy()


def quantizes(node: ir.Node) -> bool:
    return any(
        word in node.op_type for word in ("Quantize", "QLinear", "Integer", "QGemm", "NBits")
    )


def is_quantized(model: ir.Model) -> bool:
    return any(map(quantizes, model.graph.all_nodes()))


def _holds_probabilities(output: ir.Value) -> bool:
    pending, seen = [output.producer()], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        op_type = node.op_type.removeprefix("QLinear")
        if op_type in SATURATING:
            return True
        if op_type in _HANDING_ON:
            pending += [value.producer() for value in node.inputs if value is not None]
    return False


def with_probabilities(tolerance: Tolerance, model: ir.Model) -> Tolerance:
    found = (n for n, output in enumerate(model.graph.outputs) if _holds_probabilities(output))
    return dataclasses.replace(tolerance, probabilities=frozenset(found))


def _narrowest(used: Collection[str]) -> str:
    return next((name for name in BOUNDS if name in used), "float32")


def _numbers_in(node: ir.Node) -> set[str]:
    """Those that a node rounds to, in its subgraphs too. A constant that fits is not rounded."""
    inner = {name for graph in subgraphs(node) for each in graph for name in _numbers_in(each)}
    dtypes = [each.numpy() for each in map(float_dtype, node.outputs) if each]
    given = node.inputs[0] if node.op_type == "Cast" else None
    if given and dtypes and (tensor := ir.convenience.get_const_tensor(given)) is not None:
        with np.errstate(all="ignore"):
            if np.array_equal(tensor.numpy().astype(dtypes[0]), tensor.numpy()):
                return set()
    return inner | {each.name for each in dtypes} | ({"int8"} if quantizes(node) else set())


def _precisions(model: ir.Model) -> list[str]:
    """For each output, the narrowest numbers that it is computed in."""
    used: dict[ir.Value, set[str]] = {}
    for node in model.graph:
        found = _numbers_in(node).union(*(used.get(each, ()) for each in reads(node)))
        used |= dict.fromkeys(node.outputs, set() if node.op_type in ("Shape", "Size") else found)
    return [_narrowest(used.get(each, ())) for each in model.graph.outputs]


def tolerance_by_output(tolerance: Tolerance, *models: ir.Model) -> Tolerance:
    """For the outputs of sorted models, each at the narrowest numbers that feed it in any."""
    found = tuple(map(_narrowest, zip(*map(_precisions, models), strict=True)))
    own = dataclasses.replace(tolerance, precision=_narrowest(found), precisions=found)
    return with_probabilities(own, models[-1])


def tolerance_for(tolerance: Tolerance, model: ir.Model) -> Tolerance:
    """For any value of a model, at the narrowest numbers that feed an output."""
    return dataclasses.replace(tolerance_by_output(tolerance, model), precisions=())
