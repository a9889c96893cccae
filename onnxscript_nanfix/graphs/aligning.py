"""Which nodes of two graphs do the same work, though perhaps on other values."""

from __future__ import annotations

import difflib
import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.graphs.typing import subgraphs
from onnxscript_nanfix.graphs.weights import has_data

# The operand that gives a shape. It may be a constant in one graph and computed in the other.
_SHAPES = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}
_RANDOM = set(
    """Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike""".split()
)


def operands(node: ir.Node) -> list[ir.Value | None]:
    """A node's inputs, and then each use that its subgraphs make of a value from outside."""
    return [*node.inputs, *(each for each in _inner_uses(node) if each.graph is node.graph)]


def _inner_uses(node: ir.Node) -> Iterator[ir.Value]:
    for graph in subgraphs(node):
        for inner in graph.all_nodes():
            yield from (each for each in inner.inputs if each is not None)


def _contents(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()


class Constants:
    """Tells when constants of different graphs are the same.

    Args:
        weights: The initializers that go by their names, since the user may replace them.
    """

    def __init__(self, weights: Collection[str]) -> None:
        self._weights = weights
        self._keys: dict[ir.Value, Hashable] = {}

    def key(self, value: ir.Value) -> Hashable:
        """None for a value that is computed."""
        if value not in self._keys:
            node = value.producer()
            if value.is_initializer():
                is_named = value.name in self._weights or not has_data(value.const_value)
                self._keys[value] = value.name if is_named else _contents(value.const_value)  # type: ignore[arg-type]
            elif node is not None and node.op_type == "Constant":
                self._keys[value] = _contents(ir.convenience.get_const_tensor(value))  # type: ignore[arg-type]
            else:
                self._keys[value] = None
        return self._keys[value]

    def are_same(self, a: ir.Value, b: ir.Value) -> bool:
        return self.key(a) is not None and self.key(a) == self.key(b)


def _structure(node: ir.Node, numbers: dict[ir.Value, int]) -> Hashable:
    """The operator and its attributes. `numbers` tells apart the values inside subgraphs."""
    attributes: list[Hashable] = []
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR:
            attributes.append((name, _contents(attribute.as_tensor())))
        elif attribute.type != ir.AttributeType.GRAPH:
            attributes.append((name, repr(attribute.value)))
    for graph in subgraphs(node):
        for value in (*graph.inputs, *graph.initializers.values()):
            numbers[value] = len(numbers)
            attributes.append(None if value.const_value is None else _contents(value.const_value))
        for inner in graph:
            attributes.append((_structure(inner, numbers), tuple(map(numbers.get, inner.inputs))))  # type: ignore[arg-type]
            for value in inner.outputs:
                numbers[value] = len(numbers)
        attributes.append(tuple(map(numbers.get, graph.outputs)))
    return node.domain, node.op_type, len(node.outputs), tuple(attributes)


def _kind(value: ir.Value) -> Hashable:
    return str(value.type), None if value.shape is None else len(value.shape)


def _signature(node: ir.Node, constants: Constants) -> Hashable:
    """Weights and attributes must agree, so that the runtime still sees them as constants."""

    def described(position: int, value: ir.Value | None) -> Hashable:
        if value is None or _SHAPES.get(node.op_type) == position:
            return None
        return constants.key(value) or _kind(value)

    given = tuple(described(*each) for each in enumerate(operands(node)))
    return (
        _structure(node, {}),
        given,
        tuple(map(_kind, node.outputs)),
        _upstream.recorded_source(node),
    )


def ancestors(values: Iterable[ir.Value]) -> set[ir.Node]:
    pending, found = list(values), set()
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            pending += filter(None, operands(node))
    return found


def _common(
    nodes: Sequence[Sequence[ir.Node]], constants: Constants
) -> Iterator[tuple[ir.Node, ir.Node]]:
    """As a diff finds the common lines of two texts."""
    numbers: dict[Hashable, int] = {}
    texts = [
        [numbers.setdefault(_signature(node, constants), len(numbers)) for node in each]
        for each in nodes
    ]
    blocks = difflib.SequenceMatcher(None, texts[0], texts[1], autojunk=False).get_matching_blocks()
    for i, j, length in blocks:
        yield from zip(nodes[0][i : i + length], nodes[1][j : j + length], strict=True)


def matches(
    a: ir.Graph, b: ir.Graph, constants: Constants, early: Collection[ir.Node] = ()
) -> dict[ir.Node, ir.Node]:
    """Pairs of nodes in the order of both graphs.

    Args:
        early: Nodes that run before it is known which graph holds. They are paired with each other.
    """
    nodes = [[node for node in graph if node.op_type != "Constant"] for graph in (a, b)]
    first = [[node for node in each if node in early] for each in nodes]
    rest = [[node for node in each if node not in early] for each in nodes]
    found: dict[ir.Node, ir.Node] = {}
    for ours, theirs in (*_common(first, constants), *_common(rest, constants)):
        given = zip(operands(ours), operands(theirs), strict=True)
        # A value that an If chooses is not worth a copy for its shape alone.
        may_choose = ours.op_type not in ("Shape", "Size") and ours not in early
        if all(
            _is_shared(x, y, found) or (may_choose and _can_be_chosen(x, y))
            for x, y in given
            if x is not None and y is not None and not constants.are_same(x, y)
        ):
            found[ours] = theirs
    alone = {*nodes[0], *nodes[1]} - {*found, *found.values()}
    # A node outside the pairs may be copied into two branches, and noise must be drawn once.
    is_random = any(each.op_type in _RANDOM for node in alone for each in _with_inner(node))
    return {ours: theirs for ours, theirs in found.items() if ours in early or not is_random}


def _can_be_chosen(a: ir.Value, b: ir.Value) -> bool:
    """Only tensors. The optimizer unpacks a sequence where its readers are beside it."""
    return isinstance(a.type, ir.TensorType) and a.type == b.type


def _with_inner(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def _is_shared(a: ir.Value, b: ir.Value, found: dict[ir.Node, ir.Node]) -> bool:
    if (source := a.producer()) is None:
        return a.is_graph_input() and b.is_graph_input() and a.name == b.name
    return found.get(source) is b.producer() and source in found and a.index() == b.index()
