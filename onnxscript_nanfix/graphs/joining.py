"""Join two models of the same inputs and outputs, with an If around each part that differs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.graphs import aligning

# Given the joined model's inputs, the nodes that compute a condition, and its value.
Predicate = Callable[[Sequence[ir.Value]], tuple[Sequence[ir.Node], ir.Value]]
_Pair = tuple[ir.Value, ir.Value]
_JOINED = "size_"
_OPAQUE = ("Not", "And", "Or", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")


@dataclasses.dataclass(frozen=True)
class Question:
    """The last output of the first model, which is no output of the joined one."""

    # How many last outputs both models compute before they part.
    count: int
    # That on which the first model is chosen.
    answer: bool


def is_joined_size(name: str) -> bool:
    """Whether a symbolic size stands for two on which the paths disagree."""
    return name.startswith(_JOINED)


def _prepare(model: ir.Model) -> None:
    used = dict(model.graph.initializers)
    ir.passes.Sequential(
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.CommonSubexpressionEliminationPass(),
    )(model)
    # The user may yet replace a weight that this path doesn't read.
    model.graph.initializers.update(used)
    for value in model.graph.initializers.values():
        value.dtype = value.dtype or value.const_value.dtype  # type: ignore[union-attr]


def _like(value: ir.Value, shape: ir.Shape | None) -> ir.Value:
    return ir.Value(
        name=value.name,
        type=value.type,
        shape=shape,
        const_value=value.const_value,
        metadata_props=dict(value.metadata_props),
    )


def _rank_only(shape: ir.Shape | None) -> ir.Shape | None:
    """Optimizers carry a size that a branch declares back to the values outside it."""
    return None if shape is None else ir.Shape([None] * len(shape))


def _copied(node: ir.Node, operands: Iterable[ir.Value | None]) -> ir.Node:
    """On other operands, in the order of `aligning.operands`."""
    given, inner = iter(operands), dict[ir.Value, ir.Value]()

    def made(value: ir.Value) -> ir.Value:
        return inner.setdefault(value, _like(value, _rank_only(value.shape)))

    def copy_graph(graph: ir.Graph) -> ir.Graph:
        inputs, initializers = [*map(made, graph.inputs)], [*map(made, graph.initializers.values())]
        nodes = [copy_node(each) for each in graph]
        outputs = [inner[value] for value in graph.outputs]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)

    def copy_node(old: ir.Node) -> ir.Node:
        inputs = [
            next(given) if old is node else value and (inner.get(value) or next(given))
            for value in old.inputs
        ]
        attributes = [
            ir.AttrGraph(a.name, copy_graph(a.value)) if a.type == ir.AttributeType.GRAPH else a
            for a in old.attributes.values()
        ]
        new = ir.Node(
            old.domain, old.op_type, inputs, attributes, outputs=[*map(made, old.outputs)]
        )
        new.name, new.version = old.name, old.version
        new.metadata_props.update(old.metadata_props)
        new.meta.update(old.meta)
        return new

    return copy_node(node)


def _cannot_fail(node: ir.Node) -> bool:
    """Of a node that leads to a number, on the path that it doesn't belong to."""
    source = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
    if node.op_type == "Squeeze":
        return source is not None and source.op_type == "Shape"
    if node.op_type in ("Div", "Mod"):
        divisor = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
        return divisor is not None and bool(divisor.numpy().all())
    return node.op_type in ("Shape", "Add", "Sub", "Mul", "Neg", "Identity")


class _Joiner:
    def __init__(
        self, a: ir.Graph, b: ir.Graph, choice: Predicate | Question, weights: Collection[str]
    ) -> None:
        self._sides, self._choice = (a, b), choice
        # The outputs from here on are conditions, and both paths have the nodes behind them.
        self._own = len(a.outputs) - (choice.count if isinstance(choice, Question) else 0)
        self._early = aligning.ancestors([*a.outputs[self._own :], *b.outputs[self._own :]])
        self._constants = aligning.Constants(weights)
        self._matches = aligning.matches(a, b, self._constants, self._early)
        self._matched = {*self._matches, *self._matches.values()}
        self._order = {node: n for graph in (a, b) for n, node in enumerate(graph)}
        self._size_names: dict[tuple[str, str], str] = {}
        self._taken = {
            str(size) for node in (*a, *b) for value in node.outputs for size in (value.shape or ())
        }
        self.graph = ir.Graph([], [], nodes=[], name=a.name, metadata_props=dict(a.metadata_props))
        # For a pair, the value that is the first on one path and the second on the other.
        self._pairs: dict[Hashable, ir.Value] = {}
        # For a value of either graph, one that is the same on that graph's path.
        self._stands_for: dict[ir.Value, ir.Value] = {}
        self._stored: dict[Hashable, ir.Value] = {}

    def _shape(self, pair: _Pair) -> ir.Shape | None:
        """Sizes on which the paths disagree get a name, so that equal ones are still known."""
        a, b = (each.shape for each in pair)
        if a is None or b is None or len(a) != len(b):
            return None
        return ir.Shape([self._size(*sizes) for sizes in zip(a, b, strict=True)])

    def _size(self, a: int | ir.SymbolicDim, b: int | ir.SymbolicDim) -> int | str | None:
        if any(isinstance(each, ir.SymbolicDim) and each.value is None for each in (a, b)):
            return None
        if str(a) == str(b):
            return a if isinstance(a, int) else a.value
        if (key := (str(a), str(b))) not in self._size_names:
            names = (f"{_JOINED}{number}" for number in itertools.count())
            self._size_names[key] = next(each for each in names if each not in self._taken)
            self._taken.add(self._size_names[key])
        return self._size_names[key]

    def _key(self, pair: _Pair) -> Hashable:
        return tuple(self._constants.key(each) or each for each in pair)

    def _record(self, pair: _Pair, value: ir.Value) -> ir.Value:
        value.shape = self._shape(pair)
        self._pairs[self._key(pair)] = value
        for each in pair:
            self._stands_for.setdefault(each, value)
        return value

    def _constant(self, value: ir.Value) -> ir.Value:
        """Stored once, outside all branches."""
        if (key := self._constants.key(value)) not in self._stored:
            if (node := value.producer()) is not None:
                self.graph.append(copy := _copied(node, []))
                new = copy.outputs[0]
                new.shape = value.shape
            else:
                new = _like(value, value.shape)
                while new.name in self.graph.initializers:
                    new.name = f"{new.name}_"
                self.graph.register_initializer(new)
            self._stored[key] = new
        return self._stored[key]

    def _outside(self, value: ir.Value) -> ir.Value:
        return self._constant(value) if self._constants.key(value) else self._stands_for[value]

    def _known(self, pair: _Pair) -> ir.Value | None:
        if self._constants.are_same(*pair):
            return self._constant(pair[0])
        return self._pairs.get(self._key(pair))

    def _needed(self, values: Iterable[ir.Value]) -> list[ir.Node] | None:
        """The nodes that compute values from what is there, or None if a shared one is missing."""
        pending, found = list(values), set()
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or value in self._stands_for or self._constants.key(value):
                continue
            if node in self._matched:
                return None
            if node not in found:
                found.add(node)
                pending += filter(None, aligning.operands(node))
        return sorted(found, key=self._order.__getitem__)

    def _branch(self, values: Sequence[ir.Value], name: str) -> ir.Graph:
        branch, own = ir.Graph([], [], nodes=[], name=name), dict[ir.Value, ir.Value]()

        def find(value: ir.Value) -> ir.Value:
            return own.get(value) or self._outside(value)

        for node in self._needed(values) or ():
            branch.append(copy := _copied(node, (x and find(x) for x in aligning.operands(node))))
            own |= zip(node.outputs, copy.outputs, strict=True)
        for value in values:
            result = find(value)
            if result.graph is not branch or result in branch.outputs:
                branch.append(copy := ir.node("Identity", [result]))
                result = copy.outputs[0]
                result.type, result.shape = value.type, _rank_only(value.shape)
            branch.outputs.append(result)
        for value in (each for node in branch for each in node.outputs if each.name):
            value.name = f"{value.name}_{name}"
        return branch

    @functools.cached_property
    def _condition(self) -> ir.Value:
        if isinstance(self._choice, Question):
            condition = self._outside(self._sides[0].outputs[-1])
        else:
            nodes, condition = self._choice(self.graph.inputs)
            self.graph.extend(nodes)
        if (source := condition.producer()) and source.op_type in _OPAQUE:
            return condition
        # ONNX Runtime's `quant_pre_process` takes sizes for unequal unless their formulas are the
        # same, and would then put one branch in the place of both.
        self.graph.append(node := ir.node("And", [condition, condition]))
        node.outputs[0].type, node.outputs[0].shape = condition.type, condition.shape
        return node.outputs[0]

    def _is_plain_size(self, value: ir.Value) -> bool:
        """Whether it is a number that can be worked out from shapes on either path, at no risk."""
        is_number = (value.dtype, value.shape) == (ir.DataType.INT64, [])
        if isinstance(self._choice, Question) or not is_number:
            return False
        return all(map(_cannot_fail, self._needed([value]) or ()))

    def _select(self, pair: _Pair) -> None:
        """A size that comes out of an If is put on the GPU, and has been read back wrongly."""
        for node in self._needed(pair) or ():
            self.graph.append(copy := _copied(node, (x and self._outside(x) for x in node.inputs)))
            self._stands_for |= zip(node.outputs, copy.outputs, strict=True)
        self.graph.append(node := ir.node("Where", [self._condition, *map(self._outside, pair)]))
        node.outputs[0].name, node.outputs[0].type = pair[0].name, pair[0].type
        self._record(pair, node.outputs[0])

    def _choose(self, wanted: Sequence[_Pair]) -> None:
        """One If for all the pairs that can be computed by now."""
        missing = {self._key(pair): pair for pair in wanted if self._known(pair) is None}
        ready = [pair for pair in missing.values() if self._needed(pair) is not None]
        if sizes := [pair for pair in ready if all(map(self._is_plain_size, pair))]:
            for pair in sizes:
                self._select(pair)
            return
        first, second = zip(*ready, strict=True)
        if isinstance(self._choice, Question) and not self._choice.answer:
            first, second = second, first
        branches = {"then_branch": self._branch(first, "then")}
        branches["else_branch"] = self._branch(second, "else")
        node = ir.node("If", [self._condition], branches, num_outputs=len(ready))
        self.graph.append(node)
        for pair, output in zip(ready, node.outputs, strict=True):
            # A name is tied to one of torch's nodes, so no second value may get one like it.
            suffix = "__chosen" if pair[0] in self._stands_for else ""
            output.name, output.type = f"{pair[0].name}{suffix}", pair[0].type
            self._record(pair, output)

    def _share(self, ours: ir.Node, given: Iterable[ir.Value | None]) -> None:
        self.graph.append(copy := _copied(ours, given))
        if ours not in self._matches:
            self._stands_for |= zip(ours.outputs, copy.outputs, strict=True)
            return
        for x, y, new in zip(ours.outputs, self._matches[ours].outputs, copy.outputs, strict=True):
            self._record((x, y), new)

    def join(self) -> ir.Graph:
        a, b = self._sides
        for pair in zip(a.inputs, b.inputs, strict=True):
            self.graph.inputs.append(self._record(pair, _like(pair[0], None)))
        for value in (*a.initializers.values(), *b.initializers.values()):
            self._constant(value)
        for node in (each for each in a if each in self._early and each.op_type != "Constant"):
            self._share(node, [x and self._outside(x) for x in aligning.operands(node)])
        steps = [
            (ours, list(zip(aligning.operands(ours), aligning.operands(theirs), strict=True)))
            for ours, theirs in self._matches.items()
            if ours not in self._early
        ]
        outputs = list(zip(a.outputs, b.outputs, strict=True))[: self._own]
        wanted = [(x, y) for _, pairs in steps for x, y in pairs if x and y] + outputs

        def value_of(pair: _Pair) -> ir.Value:
            while self._known(pair) is None:
                self._choose(wanted)
            found = self._known(pair)
            assert found is not None
            return found

        for ours, pairs in steps:
            self._share(ours, [value_of((x, y)) if x and y else None for x, y in pairs])
        self.graph.outputs.extend([value_of(pair) for pair in outputs])
        self.graph.outputs.extend([self._outside(each) for each in a.outputs[self._own : -1]])
        return self.graph


def join(
    when: ir.Model, otherwise: ir.Model, choice: Predicate | Question, weights: Collection[str]
) -> ir.Model:
    """A model that is `when` where that is chosen, with its names. It uses up both, which must be
    `flattened`.

    Args:
        weights: The names of the initializers that are the same in both.
    """
    model, other = when, otherwise
    _prepare(model)
    _prepare(other)
    graph = _Joiner(model.graph, other.graph, choice, weights).join()
    graph.opset_imports.update({**other.opset_imports, **model.opset_imports})
    model.graph = graph
    ir.passes.Sequential(common.OutputFixPass(), common.NameFixPass())(model)
    return model
