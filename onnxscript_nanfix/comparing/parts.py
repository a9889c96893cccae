"""Run a graph in parts, so that neither all its weights nor all its values are in memory."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.comparing.comparer import is_float
from onnxscript_nanfix.files import protos, readable
from onnxscript_nanfix.graphs.typing import float_dtype, has_halves, is_plain_tensor, reads
from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.strict import Strict

_PART_BYTES, _LARGEST_PROTO = 1 << 28, 1 << 30
# The length of a part whose values are watched. It follows from how large they turn out.
_FEWEST_NODES, _MOST_NODES = 16, 1024
_GIVEN = "given:"


def fitting(array: Any, value: ir.Value) -> Any:
    """An array of another side in the width of a value of this one."""
    if not (isinstance(array, np.ndarray) and value.dtype and is_plain_tensor(value)):
        return array
    are_floats = is_float(array) and float_dtype(value)
    are_integers = array.dtype.kind in "iu" and value.dtype.is_integer()
    with np.errstate(over="ignore"):
        return (
            array.astype(value.dtype.numpy(), copy=False) if are_floats or are_integers else array
        )


def _is_a_size(arrays: Sequence[Any]) -> bool:
    """A compiler needs such values as constants."""
    first = arrays[0]
    is_small = isinstance(first, np.ndarray) and first.ndim <= 1 and first.size <= 8
    return is_small and first.dtype == np.int64 and all(np.array_equal(first, x) for x in arrays)


def _described(name: str, arrays: Sequence[np.ndarray]) -> onnx.ValueInfoProto:
    shapes = [each.shape for each in arrays]
    shape = None
    if len(set(map(len, shapes))) == 1:
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    kind = onnx.helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
    return onnx.helper.make_tensor_value_info(name, kind, shape)


def _with_scalar_ranges(graph: onnx.GraphProto) -> None:
    """ONNX Runtime takes a vector of one for a bound, but only where it doesn't know the shape."""
    for position, node in reversed(
        [each for each in enumerate(graph.node) if each[1].op_type == "Range"]
    ):
        bounds, shape = list(node.input), f"{node.output[0]}:scalar"
        node.input[:] = scalars = [f"{shape}{number}" for number in range(len(bounds))]
        graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(0, np.int64), shape))
        for bound, scalar in zip(bounds, scalars, strict=True):
            graph.node.insert(position, onnx.helper.make_node("Reshape", [bound, shape], [scalar]))


class _Run:
    def __init__(
        self,
        model: ir.Model,
        feeds: Sequence[Feeds],
        runtime: Runtime,
        wanted: Collection[str],
        given: Mapping[str, Any],
    ) -> None:
        self._model, self._runtime, self._given = model, runtime, given
        self._wanted, self._live = set(wanted), [dict(each) for each in feeds]
        self._reads: dict[ir.Node, list[ir.Value]] = {}
        # Of each value that is read as it was computed, how many readers have yet to run.
        self._readers: collections.Counter[str | None] = collections.Counter()
        for node in reversed(model.graph):
            if any(v.name in self._wanted or v.name in self._readers for v in node.outputs):
                self._reads[node] = reads(node)
                self._readers.update(v.name for v in self._reads[node] if v.name not in given)
        self._keeps_shapes = not (given or isinstance(runtime, Strict))
        # The time to load grows faster than the graph, and "strict" fuses nothing.
        self._longest_part = _MOST_NODES if isinstance(runtime, Strict) else len(model.graph)
        if isinstance(runtime, Strict) and not has_halves(model):
            self._runtime = OnnxRuntime(optimize=False)  # The same, without retyping each part.

    def _next_part(self, pending: collections.deque[ir.Node], most_nodes: int) -> list[ir.Node]:
        part: list[ir.Node] = []
        # Sequences and packed numbers can't be handed from one part to the next.
        size, held = 0, set[str | None]()
        while pending:
            read = self._reads[pending[0]]
            size += sum(v.const_value.nbytes for v in read if v.const_value is not None)
            if part and not held and (len(part) >= most_nodes or size > _PART_BYTES):
                break
            part.append(pending.popleft())
            self._readers.subtract(v.name for v in read if v.name not in self._given)
            held.update(v.name for v in part[-1].outputs if not is_plain_tensor(v))
            held = {name for name in held if self._readers[name] > 0}
        return part

    def _serialized(
        self, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
    ) -> onnx.ModelProto:
        weights = [v for v in inputs if v.is_initializer() and v.name not in self._live[0]]
        view = ir.GraphView(
            [value for value in inputs if value.is_graph_input() and value.name in self._live[0]],
            outputs,
            nodes=nodes,
            initializers=weights,
            opset_imports=self._model.opset_imports,
            name="part",
        )
        version, functions = max(self._model.ir_version, 4), self._model.functions.values()
        return readable.to_proto(ir.Model(view, ir_version=version, functions=functions))  # type: ignore[arg-type]

    def _loaded(self, part: onnx.ModelProto) -> Loaded:
        external = list(protos.external_tensors(part))
        folder = protos.data_folder(self._model) if external else ""
        sizes = (math.prod(x.dims) * ir.DataType(x.data_type).itemsize for x in external)
        if sum(sizes) > _LARGEST_PROTO:
            # One node can hold that much, as the If of a merged decoder does.
            return self._runtime.load(readable.from_proto(part, folder))
        protos.take_data_in(part, folder)
        return self._runtime.load(part)

    def _results(self, nodes: list[ir.Node], outputs: list[ir.Value]) -> Iterator[list[Any]]:
        read = list(dict.fromkeys(value for node in nodes for value in self._reads[node]))
        made = {value for node in nodes for value in node.outputs}
        earlier = [value for value in read if value not in made and value.name not in self._given]
        constants = [n for v in earlier if (n := v.producer()) and n.op_type == "Constant"]
        proto = self._serialized([*constants, *nodes], earlier, outputs)
        graph = proto.graph

        handed = {
            str(value.name): [each[str(value.name)] for each in self._live]
            for value in earlier
            if value.producer() and value.producer() not in constants
        }
        for value in (each for each in read if each.name in self._given):
            array = fitting(self._given[str(value.name)], value)
            handed[f"{_GIVEN}{value.name}"] = [array] * len(self._live)
        for node in (each for body in protos.bodies([graph]) for each in body.node):
            if not self._given.keys().isdisjoint(node.input):
                node.input[:] = [_GIVEN + n if n in self._given else n for n in node.input]
        if not self._keeps_shapes:
            # A declared size may be stale, and a size with one name may differ between values.
            for each in (*graph.output, *graph.value_info):
                if each.type.HasField("tensor_type"):
                    each.type.tensor_type.ClearField("shape")
        fed = {each.name: [live[each.name] for live in self._live] for each in graph.input}
        for name, arrays in handed.items():
            if _is_a_size(arrays):
                graph.initializer.append(onnx.numpy_helper.from_array(arrays[0], name))
            else:
                graph.input.append(_described(name, arrays))
                fed[name] = arrays

        if handed and isinstance(self._runtime, Strict | OnnxRuntime):
            _with_scalar_ranges(graph)
        run = self._loaded(proto)
        for position in range(len(self._live)):
            yield run({name: arrays[position] for name, arrays in fed.items()})

    def values(self, *, is_watching: bool) -> Iterator[tuple[int, str, Any]]:
        graph = self._model.graph
        for value in {*graph.inputs, *graph.initializers.values()}:
            for position, live in enumerate(self._live if value.name in self._wanted else ()):
                name, weight = str(value.name), value.const_value
                yield position, name, live[name] if name in live else weight.numpy()  # type: ignore[union-attr]

        pending = collections.deque(reversed(self._reads))
        most_nodes = 2 * _FEWEST_NODES if is_watching else self._longest_part
        while pending:
            nodes = self._next_part(pending, most_nodes)
            self._keeps_shapes &= not pending
            outputs = [
                value
                for node in nodes
                for value in node.outputs
                if value.name in self._wanted
                or (self._readers[value.name] > 0 and node.op_type != "Constant")
            ]
            size = 0
            for position, results in enumerate(self._results(nodes, outputs) if outputs else ()):
                found = dict(zip((str(value.name) for value in outputs), results, strict=True))
                size = max(size, sum(getattr(each, "nbytes", 0) for each in results))
                yield from ((position, *item) for item in found.items() if item[0] in self._wanted)
                known = (self._live[position] | found).items()
                self._live[position] = {k: v for k, v in known if self._readers[k] > 0}
            if is_watching and size < _PART_BYTES / 8:
                most_nodes = min(2 * most_nodes, _MOST_NODES)
            elif is_watching and size > _PART_BYTES:
                most_nodes = max(most_nodes // 2, _FEWEST_NODES)


def watch(
    model: ir.Model,
    feeds: Sequence[Feeds],
    runtime: Runtime,
    wanted: Collection[str],
    given: Mapping[str, Any] | None = None,
    *,
    in_one_piece: bool = False,
) -> Iterator[tuple[int, str, Any]]:
    """The position of an input, the name of a wanted value, and what the model computes for it.

    Args:
        given: What the readers of these values get in their place.
        in_one_piece: Cut only where the weights are too large, so that the runtime can fuse.
    """
    run = _Run(model, feeds, runtime, wanted, given or {})
    return run.values(is_watching=not in_one_piece)


def tensors_of(model: ir.Model) -> list[str]:
    """The computed values that can be watched, in order."""
    values = (v for node in model.graph if node.op_type != "Constant" for v in node.outputs)
    return [value.name for value in values if value.name and is_plain_tensor(value)]
