"""The calls that a model makes on tensors without values, and making one again at other sizes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._subclasses import fake_tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import programs
from onnxscript_nanfix.capture.conditions import Condition, Point, names_in, value_at

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# They tell Python about a tensor, or set one of the `modes`, and compute nothing.
_READS = frozenset(
    """size numel nelement stride storage_offset is_contiguous __len__ dim ndimension element_size
    is_floating_point is_complex is_signed get_device is_inference __hash__ result_type
    _set_grad_enabled _enter_autocast _exit_autocast""".split()
)
_COMPUTED_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag", "data")
_SIZED = ("shape", "size", "numel", "nelement", "stride", "__len__", "nbytes")
_NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    GuardOnDataDependentSymNode,
    NotImplementedError,
    TypeError,
)


class Undecidable(Exception):
    """Shapes alone don't tell what a call gives."""


def name_of(function: Any) -> str:
    """Of an attribute too."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def is_read(function: Any) -> bool:
    name = name_of(function)
    if getattr(function, "__name__", None) == "__get__":
        return name not in _COMPUTED_ATTRIBUTES
    is_operator = hasattr(function, "_schema") or hasattr(function, "overloads")
    return not is_operator and (name in _READS or name.startswith("sym_"))


def reads_sizes(function: Any) -> bool:
    return name_of(function) in _SIZED


def modes() -> Hashable:
    """The settings on which the result of a call depends."""
    devices = (each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each))
    casts = tuple((each, torch.get_autocast_dtype(each)) for each in devices)
    return torch.is_grad_enabled(), torch.get_default_dtype(), casts


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Unlike pytree's, it goes into a slice and a `torch.Size`, and into no class of the user's."""
    if isinstance(tree, tuple | list):
        items = [mapped(each, function) for each in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: mapped(value, function) for key, value in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped((tree.start, tree.stop, tree.step), function))
    return function(tree)


def tokens(tree: Any) -> Iterator[Any]:
    """The leaves, with a string for each container, so that equal trees have equal tokens."""
    if isinstance(tree, tuple | list):
        yield f"{'list' if isinstance(tree, list) else 'tuple'} of {len(tree)}"
        for each in tree:
            yield from tokens(each)
    elif isinstance(tree, dict):
        yield from tokens(sorted(tree.items(), key=lambda item: str(item[0])))
    elif isinstance(tree, slice):
        yield "slice"
        yield from (tree.start, tree.stop, tree.step)
    else:
        yield tree


def tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tokens(tree) if isinstance(each, torch.Tensor)]


def expression_of(number: Any) -> sympy.Basic:
    """As it was worked out, before torch put in what it has assumed since."""
    return number.node._expr if isinstance(number, SYMBOLS) else sympy.sympify(number)


def at_sizes(number: Any, sizes: Point) -> Any:
    if not isinstance(number, SYMBOLS):
        return number
    expression = expression_of(number)
    if not names_in(expression) <= sizes.keys():
        raise Undecidable
    return value_at(expression, sizes)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    source: str | None
    # Whether it does more than give tensors: it writes, draws or asserts.
    has_effect: bool = False
    # What Python was told of values while it ran.
    decisions: tuple[Condition, ...] = ()
    modes: Hashable = None
    # The same for all the steps that one operator was decomposed into.
    origin: Hashable = None


def of_program(program: ExportedProgram) -> list[Step]:
    found = []
    for node in program.graph.nodes:
        if node.op == "call_function" and (node.target is operator.getitem or _is_operator(node)):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), programs.value_of)
            source = _upstream.source_line(node.meta.get("stack_trace"))
            result, origin = programs.value_of(node), programs.origin(node)[0]
            found.append(Step(node.target, args, dict(kwargs), result, source, origin=origin))
    return found


def _is_operator(node: torch.fx.Node) -> bool:
    return hasattr(node.target, "_schema") and bool(tensors(programs.value_of(node)))


@dataclasses.dataclass(frozen=True)
class Layout:
    """A tensor at given sizes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    # None for a contiguous one.
    strides: tuple[int, ...] | None = None

    @classmethod
    def of(cls, x: torch.Tensor, sizes: Point) -> Layout:
        return cls(tuple(at_sizes(each, sizes) for each in x.shape), x.dtype, x.device)

    def stand_in(self) -> torch.Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def concrete(leaf: Any, sizes: Point) -> Any:
    """An operand as `Bench` takes it."""
    return Layout.of(leaf, sizes) if isinstance(leaf, torch.Tensor) else at_sizes(leaf, sizes)


def has_written(stand_ins: Sequence[torch.Tensor]) -> bool:
    return any(each._version for each in stand_ins)


class Bench:
    """Calls functions on tensors that have only shapes."""

    def __init__(self) -> None:
        self._mode = fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def call(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, list[Any]]:
        """The result, and the tensors that stood in for the `Layout`s. Raises as eager would."""

        def made(leaf: Any) -> Any:
            return leaf.stand_in() if isinstance(leaf, Layout) else leaf

        try:
            with torch.inference_mode(False), self._mode, torch.no_grad():
                args, kwargs = mapped((args, kwargs), made)
                return function(*args, **kwargs), tensors((args, kwargs))
        except _NEEDS_VALUES as error:
            raise Undecidable from error
