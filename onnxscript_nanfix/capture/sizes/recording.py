"""Note each condition as torch meets it. Afterwards it has merged them, and lost their lines."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterator, Set
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max, Min

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import frames, programs
from onnxscript_nanfix.capture.calls import packet_name
from onnxscript_nanfix.capture.inputs import Axis
from onnxscript_nanfix.capture.programs import size_in_example, value_of
from onnxscript_nanfix.capture.sizes.conditions import Condition, in_variables

# The methods of a symbolic number that sympy may settle by taking every size for positive.
COMPARISONS = {
    **{name: getattr(sympy, name.title()) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "sym_max": Max,
    "sym_min": Min,
}
# Those that turn it into a plain one.
DECISIONS = ("guard_bool", "guard_int", "guard_float", "expect_true")

# What lies between `if n > 8` and the shape environment.
_ARITHMETIC = {
    *("torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes"),
    *("torch.fx.experimental.recording", __name__),
    *(f"{frames.PACKAGE}.capture.{each}" for each in ("patching", "frames", "values.deciding")),
}
_DYNAMOS_OWN = ("torch._dynamo.utils", "torch._dynamo.variables.builder")
_EXTREMES = (torch.sym_max, torch.sym_min)


def _passes_on(frame: types.FrameType) -> bool:
    """Whether a frame only hands `max` or `min` of sizes on."""
    if frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        function = frame.f_locals.get("func") or frame.f_locals.get("public_api")
        return function in _EXTREMES
    return frame.f_code.co_name == "_tensor_min_max"


def _is_branch() -> bool:
    for frame, module in frames.stack():
        if module in _ARITHMETIC or _passes_on(frame):
            continue
        if module.startswith("torch._dynamo"):
            # Dynamo interprets the model's Python, and runs each operator in `run_node`.
            target = getattr(frame.f_locals.get("node"), "target", None)
            is_comparison = getattr(target, "__name__", None) in COMPARISONS
            return is_comparison or module not in _DYNAMOS_OWN
        return not frames.is_in_library(frame)
    return False


class TooLong(BaseException):
    """The model reads a size so large that a loop over it would never be captured."""


class Recorder:
    """Its methods wrap those of torch. Each attempt to capture has a shape environment."""

    def __init__(self, largest_number: float = float("inf")) -> None:
        self._largest_number = largest_number
        # Afterwards only torch's own code runs, though some of it is generated and has no module.
        self.is_capturing = False
        self._found: dict[Any, dict[Any, Condition]] = collections.defaultdict(dict)

    def conditions(self, environment: Any = None) -> list[Condition]:
        """Those of an attempt, by default the last one."""
        key = environment or next(reversed(self._found), None)
        return list(self._found.get(key, {}).values())

    def fixed_as_numbers(self, program: torch.export.ExportedProgram, axes: Set[Axis]) -> set[Axis]:
        """Which of these axes a capture has fixed by reading a size as a plain number."""
        conditions = self.conditions(programs.shape_environment(program))
        read = {name for each in conditions if each.is_number for name in each.names}
        fixed = read & programs.specialized_sizes(program).keys()
        return {
            axis for axis, name in programs.axis_symbols(program).items() if name in fixed
        } & axes

    def _note(self, environment: Any, expression: Any, **kind: bool) -> None:
        found = self._found[environment]
        known = found.get(expression)
        if known is None or (kind.get("is_branch") and not known.is_branch):
            source = frames.source() if self.is_capturing else None
            found[expression] = Condition(in_variables(expression), source, **kind)

    def guard(self, original: Any, environment: Any, prefix: str, guard: Any, **rest: Any) -> Any:
        if "suppressed" not in prefix:
            self._note(environment, guard)
        return original(environment, prefix, guard, **rest)

    def decision(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        """Also where torch adds no guard, since an operator has already assumed as much."""
        expression, result = node.expr, original(node, *args, **kwargs)
        is_number, is_branch = node.pytype is not bool, self.is_capturing and _is_branch()
        if not (is_branch or is_number) or not expression.free_symbols:
            return result
        if not is_number:
            self._note(node.shape_env, expression if result else ~expression, is_branch=True)
        elif not node.shape_env._suppress_guards_tls():
            fixed = sympy.Eq(expression, result)
            self._found[node.shape_env].pop(fixed, None)
            self._note(node.shape_env, fixed, is_branch=is_branch, is_number=True)
            if result > self._largest_number and is_branch:
                raise TooLong
        return result

    def comparison(self, true: Callable[..., Any], original: Any, a: Any, b: Any) -> Any:
        """To sympy `n == 0` is false and `max(n, 1)` is n, and torch never hears of it."""
        result = original(a, b)
        if not (self.is_capturing and _is_branch() and hasattr(b, "expr")):
            return result
        if a.expr == b.expr or (result.is_bool() and result.expr.free_symbols):
            return result
        exact, assumed = true(in_variables(a.expr), in_variables(b.expr)), in_variables(result.expr)
        if exact != assumed:
            if result.is_bool():
                self._note(a.shape_env, exact if assumed else ~exact, is_branch=True)
            else:
                self._note(a.shape_env, sympy.Eq(exact, assumed), is_branch=True)
        return result


def _only_moves_to_outputs(node: torch.fx.Node) -> bool:
    """Whether nothing that follows depends on a value's rank."""
    return all(
        user.op == "output"
        or (
            torch.Tag.pointwise in getattr(user.target, "tags", ()) and _only_moves_to_outputs(user)
        )
        for user in node.users
    )


def of_squeezes(program: torch.export.ExportedProgram) -> Iterator[Condition]:
    """The rules in `ranks.py` settle which axes a `squeeze` drops, with no guard."""
    for node in program.graph.nodes:
        if packet_name(node.target) not in ("squeeze", "squeeze_", "squeeze_copy"):
            continue
        x, dim = value_of(node.args[0]), (*node.args[1:], node.kwargs.get("dim"))[0]
        if not x.ndim or (dim is None and _only_moves_to_outputs(node)):
            continue
        named: Any = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        for size in (x.shape[axis] for axis in named if not isinstance(x.shape[axis], int)):
            relation = sympy.Eq if dim is not None and size_in_example(size) == 1 else sympy.Ne
            source = _upstream.source_line(node.meta.get("stack_trace"))
            yield Condition(relation(in_variables(size.node.expr), 1), source)
