"""Decompose a program piece by piece, where torch would trace all of it twice more.

A node that has a translation is copied. Any other is traced alone, by torch's own rules, and once
for all its repeats. The nodes that write to a tensor are traced together with its views.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export import utils
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram, _trace, exported_program
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.node import map_arg
from torch.fx.traceback import NodeSource, NodeSourceAction

from onnxscript_nanfix.capture import steps
from onnxscript_nanfix.capture.calls import packet_name, pytree, written
from onnxscript_nanfix.capture.eager import storage
from onnxscript_nanfix.capture.programs import value_of

_KEY = torch._C.DispatchKey
# In a traced node's metadata, the position in its piece of the node that it comes from.
_SOURCE = "onnxscript_nanfix.source"


class NeedsTheWhole(Exception):
    """The program has a subgraph, state, or a tensor of another kind."""


class Rules:
    """torch's decompositions, for all operators but those that have a translation."""

    def __init__(self, table: Mapping[Any, Callable[..., Any]]) -> None:
        split: Any = exported_program._split_decomp_table_to_cia_and_python_decomp
        self.composite, self.python = split(dict(table))

    def leave_alone(self, target: Any) -> bool:
        if not isinstance(target, torch._ops.OpOverload):
            return True
        if target in self.composite:
            return self.composite[target] is utils._special_op_to_preserve_cia
        is_composite = utils._is_cia_op(target) or target.py_kernels.keys() - {_KEY.Meta}
        # These lose their meaning, or their arguments, when writes are taken out.
        is_special = target.__name__.startswith(("lift", "detach", "alias", "_to_copy"))
        return not (
            is_composite or is_special or target in self.python or target._schema.is_mutable
        )


def _require_plain(node: Node) -> None:
    is_subgraph = node.op == "get_attr" or isinstance(node.target, torch._ops.HigherOrderOperator)
    tensors = steps.tensors(value_of(node))
    are_plain = all(type(x) is FakeTensor and x.layout == torch.strided for x in tensors)
    if is_subgraph or not are_plain:
        raise NeedsTheWhole


def _pieces(calls: Sequence[Node], inputs: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """A piece runs from the first view of a tensor to the last write to it."""
    given = {storage(x) for node in inputs for x in steps.tensors(value_of(node))}
    holders: dict[int, list[int]] = {}
    ends = list(range(len(calls)))
    for position, node in enumerate(calls):
        if torch.is_tensor(x := value_of(node)):
            holders.setdefault(storage(x), []).append(position)
        is_writer = hasattr(node.target, "_schema") and node.target._schema.is_mutable
        for x in steps.tensors(map_arg(written(*_call(node)), value_of)) if is_writer else ():
            if storage(x) in given:
                raise NeedsTheWhole
            base = calls[holders[storage(x)][0]]
            aliasing = (each for each in base.users if each is node or _holds(each, storage(x)))
            first = min(map(calls.index, aliasing))
            ends[first] = max(ends[first], position)
    start = 0
    while start < len(calls):
        end = start
        while (further := max(ends[start : end + 1])) > end:
            end = further
        yield calls[start : end + 1]
        start = end + 1


def _call(node: Node) -> tuple[Any, Any, Any]:
    return node.target, node.args, node.kwargs


def _returned(graph: Graph) -> Any:
    return graph.output_node().args[0]


def _holds(node: Node, memory: int) -> bool:
    return any(storage(x) == memory for x in steps.tensors(value_of(node)))


def _described(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        numbers = (*leaf.shape, *leaf.stride(), leaf.storage_offset())
        return leaf.dtype, leaf.device, leaf.is_conj(), leaf.is_neg(), *map(_described, numbers)
    # The text tells the two zeros apart, and takes NaN for NaN.
    return leaf.node.expr if isinstance(leaf, steps.SYMBOLS) else repr(leaf)


def _anew(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, proxy_tensor.snapshot_fake, value)


@dataclasses.dataclass(frozen=True)
class _Traced:
    graph: Graph
    # In its nodes, what each input and then each of the piece's `_results` has come to.
    results: list[Any]


def _results(piece: Sequence[Node]) -> list[Node]:
    inside = set(piece)
    return [node for node in piece if not inside.issuperset(node.users)]


def _trace_piece(
    piece: Sequence[Node], inputs: Sequence[Node], rules: Rules, sizes: Any
) -> _Traced:
    structures = []

    def run(*operands: Any) -> list[Any]:
        values, mode = dict(zip(inputs, operands, strict=True)), proxy_tensor.get_proxy_mode()
        assert mode is not None
        for position, node in enumerate(piece):
            function, args, kwargs = map_arg(_call(node), values.__getitem__)
            values[node] = function(*args, **kwargs)
            # A size that follows from values keeps the symbol that later nodes know it by.
            symbolic_shapes.rebind_unbacked(sizes, node, values[node])
            for made in reversed(mode.tracer.graph.nodes):
                if made.meta.setdefault(_SOURCE, position) != position:
                    break
        leaves, structure = pytree.tree_flatten([values[x] for x in (*inputs, *_results(piece))])
        structures.append(structure)
        return leaves

    functional = dispatch_functionalize(run, FunctionalTensorMode(export=True))
    operands = _anew([value_of(each) for each in inputs])
    graph = proxy_tensor.make_fx(functional, rules.python)(*operands).graph
    for node in graph.nodes:
        _require_plain(node)
    return _Traced(graph, pytree.tree_unflatten(_returned(graph), structures[0]))


class _Builder:
    def __init__(self, rules: Rules, sizes: Any) -> None:
        self._rules, self._sizes, self.graph = rules, sizes, Graph()
        self._new: dict[Any, Any] = {}
        self._traced: dict[Hashable, _Traced] = {}

    def copy(self, node: Node) -> None:
        if node.op != "call_function":
            self._new[node] = self.graph.node_copy(node, self._new.__getitem__)
            # A copy would not be named `input`, which is one of Python's names.
            self._new[node].name = node.name
        elif node.target is operator.getitem and not isinstance(self._new[node.args[0]], Node):
            self._new[node] = self._new[node.args[0]][node.args[1]]
        else:
            self._new[node] = self._add(node, self._new, node, value_of(node))

    def _add(self, node: Node, new: Mapping[Node, Any], source: Node, value: Any) -> Node:
        call = map_arg(_call(node), new.__getitem__)
        made = self.graph.create_node("call_function", *call, name=packet_name(call[0]) or None)
        origin = NodeSource(source, "", NodeSourceAction.CREATE)
        made.meta = source.meta | {"val": value, "from_node": [origin]}
        return made

    def decompose(self, piece: Sequence[Node]) -> None:
        if len(piece) == 1 and self._rules.leave_alone(piece[0].target):
            self.copy(piece[0])
            return
        read = dict.fromkeys(each for node in piece for each in node.all_input_nodes)
        inputs = [each for each in read if each not in piece]
        places = {node: place for place, node in enumerate([*inputs, *piece])}
        calls = [map_arg(_call(node), lambda each: f"%{places[each]}") for node in piece]
        results = [places[each] for each in _results(piece)]
        key = (
            repr((calls, results)),
            *map(_described, steps.tokens([value_of(each) for each in inputs])),
        )
        traced = self._traced.get(key) or _trace_piece(piece, inputs, self._rules, self._sizes)
        if not any(node.meta.get("unbacked_bindings") for node in (*piece, *traced.graph.nodes)):
            self._traced[key] = traced
        self._inline(traced, piece, inputs)

    def _inline(self, traced: _Traced, piece: Sequence[Node], inputs: Sequence[Node]) -> None:
        given = [self._new[each] for each in inputs]
        placeholders = traced.graph.find_nodes(op="placeholder")
        new = dict(zip(placeholders, pytree.tree_leaves(given), strict=True))
        for node in (each for each in traced.graph.nodes if each.op == "call_function"):
            source = piece[node.meta.get(_SOURCE, -1)]
            new[node] = self._add(node, new, source, _anew(value_of(node)))
        results = map_arg(traced.results, new.__getitem__)
        for node, before, after in zip(inputs, given, results, strict=False):
            # As the statistics of a batch norm are, which its schema doesn't declare.
            if node.op == "placeholder" and torch.is_tensor(value_of(node)) and after is not before:
                raise NeedsTheWhole
        self._new |= zip([*inputs, *_results(piece)], results, strict=True)


def decomposed(program: ExportedProgram, rules: Rules) -> ExportedProgram:
    """Raises `NeedsTheWhole`. The program's tensors must still share storage as they did."""
    nodes = list(program.graph.nodes)
    for node in nodes:
        _require_plain(node)
    inputs = [each for each in nodes if each.op == "placeholder"]
    pieces = list(_pieces([each for each in nodes if each.op == "call_function"], inputs))
    fake_mode = utils._detect_fake_mode_from_gm(program.graph_module)
    if fake_mode is None:
        raise NeedsTheWhole
    builder = _Builder(rules, fake_mode.shape_env)
    for node in inputs:
        builder.copy(node)
    with (
        fake_mode,
        torch.no_grad(),
        enable_python_dispatcher(),
        exported_program._override_composite_implicit_decomp(rules.composite),
        _trace._ignore_backend_decomps(),
        utils._compiling_state_context(),
    ):
        for piece in pieces:
            builder.decompose(piece)
    builder.copy(nodes[-1])
    builder.graph.eliminate_dead_code()
    module, signature = GraphModule({}, builder.graph), copy.deepcopy(program.graph_signature)
    module.meta.update(program.graph_module.meta)
    _trace._replace_unbacked_bindings(module)
    utils.apply_runtime_assertion_pass(module, types.SimpleNamespace())
    for spec, node in zip(signature.output_specs, _returned(module.graph), strict=True):
        if isinstance(node, Node):
            spec.arg = dataclasses.replace(spec.arg, name=node.name)
    return program._update(module, signature)
