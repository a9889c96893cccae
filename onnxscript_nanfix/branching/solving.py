"""Sizes at which conditions hold, or the proof that there are none, from Z3."""

from __future__ import annotations

import contextlib
import fractions
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import z3

from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.capture.conditions import Condition, Point, on_sizes, value_at, variable

# In Z3's own units of work, which don't depend on the clock. About a quarter of a second.
_MOST_WORK = 1_000_000
# No tensor has a longer axis, or more elements.
_LONGEST_AXIS, _MOST_ELEMENTS = 2**40, 2**48
_RETRIES = 4
# Where Z3 doesn't know a function, or rounding misleads it, each axis is tried at these.
_SCANNED = sorted({*range(1100), *(2**power + step for power in range(40) for step in (0, 1))})


def _real(x: Any) -> Any:
    return z3.ToReal(x) if x.is_int() else x


def _floor(x: Any) -> Any:
    return x if x.is_int() else z3.ToInt(x)


def _quotient(a: Any, b: Any) -> Any:
    """Z3's own leaves a remainder that is never negative. A divisor of 0 is 1, as in the file."""
    if not (a.is_int() and b.is_int()):
        return _floor(_real(a) / _real(b))
    return z3.If(b > 0, a / b, z3.If(b == 0, a, -a / -b))


def _remainder(a: Any, b: Any) -> Any:
    return z3.If(b == 0, 0, a - b * _quotient(a, b))


def _rounded(x: Any) -> Any:
    up = _floor(x + 0.5)
    return z3.If(z3.And(_real(up) == x + 0.5, up % 2 == 1), up - 1, up)


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


# By the name of sympy's or torch's class. torch's own translation lacks half of these.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "And": z3.And,
    "Or": z3.Or,
    "Not": z3.Not,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Max": _folding(lambda a, b: z3.If(a > b, a, b)),
    "Min": _folding(lambda a, b: z3.If(a < b, a, b)),
    "Abs": lambda x: z3.If(x < 0, -x, x),
    "Where": z3.If,
    "Identity": lambda x: x,
    "ToFloat": _real,
    "RoundToInt": lambda x: _rounded(_real(x)),
    "TruncToInt": lambda x: z3.If(x < 0, -_floor(-x), _floor(x)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _quotient),
    **dict.fromkeys(("Mod", "PythonMod"), _remainder),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: _real(a) / _real(b)),
    **dict.fromkeys(("FloorToInt", "floor"), _floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), lambda x: -_floor(-x)),
}


def _is_inexact(part: sympy.Basic) -> bool:
    return bool(
        (part.is_Float and not float(part).is_integer())
        or type(part).__name__ == "FloatTrueDiv"
        or ((part.is_Mul or part.is_Add) and not part.is_integer)
    )


@functools.lru_cache(4096)
def _rounds(expression: sympy.Basic) -> bool:
    """Whether Python's floats may give another answer than exact numbers do."""
    return any(map(_is_inexact, sympy.preorder_traversal(expression)))


def _is_sealed(expression: sympy.Basic) -> bool:
    """To a proof, an integer that comes from such floats is just some integer."""
    return type(expression).__name__.endswith("ToInt") and _rounds(expression)


@functools.lru_cache(4096)
def _is_provable(expression: sympy.Basic) -> bool:
    if _is_sealed(expression):
        return True
    return not _is_inexact(expression) and all(map(_is_provable, expression.args))


def _is_never_negative(expression: sympy.Basic) -> bool:
    name = type(expression).__name__
    if name.endswith(("ToInt", "ToFloat", "Div")) or name in ("Add", "Mul", "Min", "Max"):
        return all(map(_is_never_negative, expression.args))
    return bool(expression.is_nonnegative)


@functools.lru_cache(4096)
def _is_linear(expression: sympy.Basic) -> bool:
    for part in sympy.preorder_traversal(expression):
        varying = [each for each in part.args if each.free_symbols]
        divides = type(part).__name__.endswith(("Div", "Mod")) and part.args[1] in varying
        if divides or part.is_Pow or (part.is_Mul and len(varying) > 1):
            return False
    return True


def _may_hold(conditions: Sequence[Condition], point: Point) -> bool:
    """One that divides by 0 is never asked at that point, and rules nothing out."""
    return all(value_at(each.expression, point) in (True, None) for each in conditions)


class Solver:
    """Only `is_empty` proves anything. A witness is confirmed as Python would compute it.

    `is_bounded` says whether the bounds that the user gave are taken for granted.
    """

    def __init__(self, space: Space) -> None:
        self._space, self._context = space, z3.Context()
        self._solver = z3.SimpleSolver(ctx=self._context)
        self._solver.set("rlimit", _MOST_WORK)
        # Until Z3 has once given up, it gets the wishes that multiply sizes too.
        self._takes_products = True
        self._term = functools.cache(self._translated)
        self._sizes = {name: self._term(variable(name)) for name in space.start}
        for size in self._sizes.values():
            self._solver.add(size >= 0, size <= _LONGEST_AXIS)
        self._solver.add(*(self._term(each.expression) for each in space.ties))

    def _translated(self, expression: Any, for_proof: bool = False) -> Any:
        """A function that Z3 doesn't know may have any value."""
        name, context = type(expression).__name__, self._context
        if expression in (sympy.true, sympy.false):
            return z3.BoolVal(bool(expression), context)
        if expression.is_Integer:
            return z3.IntVal(int(expression), context)
        if expression.is_Number and expression.is_finite:
            return z3.RealVal(str(fractions.Fraction(float(expression))), context)
        if for_proof and _is_sealed(expression):
            unknown = z3.Int(str(expression), context)
            return _FUNCTIONS["Abs"](unknown) if _is_never_negative(expression) else unknown
        operands = (self._term(each, for_proof) for each in expression.args)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return _FUNCTIONS["Mul"](*[next(operands)] * int(expression.exp))
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*operands)
        if expression.is_integer:
            return z3.Int(str(expression), context)
        return (z3.Bool if expression.is_Symbol else z3.Real)(str(expression), context)

    def _all(self, conditions: Sequence[Condition]) -> Any:
        return z3.And(*(self._term(each.expression) for each in conditions), self._context)

    @contextlib.contextmanager
    def _assuming(self, *terms: Any) -> Iterator[None]:
        self._solver.push()
        try:
            self._solver.add(*terms)
            yield
        finally:
            self._solver.pop()

    def _check(self, *wishes: Any) -> Any:
        """The limit on elements multiplies sizes, so it is added only once it is broken."""
        result = self._solver.check(*wishes)
        if result == z3.sat and self._space.elements(self._point()) > _MOST_ELEMENTS:
            self._solver.add(self._space.elements(self._sizes) <= _MOST_ELEMENTS)
            return self._solver.check(*wishes)
        return result

    def _point(self) -> Point:
        model = self._solver.model()
        return {name: model.eval(size, True).as_long() for name, size in self._sizes.items()}

    def _required(self, conditions: Sequence[Condition], is_bounded: bool) -> list[Condition]:
        return [*conditions, *(self._space.bounds if is_bounded else ())]

    def is_empty(
        self,
        conditions: Sequence[Condition],
        among: Sequence[Sequence[Condition]] = ((),),
        *,
        is_bounded: bool = True,
    ) -> bool:
        """Whether it is proved that no input meets all these, in any of some regions."""
        if ~conditions[-1] in conditions:
            return True

        def exact(given: Sequence[Condition]) -> Any:
            provable = (each.expression for each in given if _is_provable(each.expression))
            return z3.And(*(self._term(each, True) for each in provable), self._context)

        regions = z3.Or(*map(exact, among), self._context)
        with self._assuming(exact(self._required(conditions, is_bounded)), regions):
            return bool(self._check() == z3.unsat)

    def witness(
        self,
        conditions: Sequence[Condition],
        wished: Sequence[Condition] = (),
        among: Sequence[Sequence[Condition]] = ((),),
        *,
        is_bounded: bool = True,
        is_nearest: bool = False,
        is_ordinary: bool = True,
    ) -> Point | None:
        """Sizes that meet the conditions, in one of some regions. None proves nothing.

        Args:
            wished: Conditions to meet as well if that can be done, the most wanted first.
            is_nearest: Whether each size is then to be as near the example's as it can.
            is_ordinary: Whether sizes of 0 and 1 and large ones are a last resort.
        """
        required = on_sizes(self._required(conditions, is_bounded))

        def is_met(point: Point) -> bool:
            is_inside = any(_may_hold(on_sizes(region), point) for region in among)
            return is_inside and _may_hold([*required, *self._space.ties], point)

        given = (each.expression for each in itertools.chain(required, *among))
        if any(_rounds(each) and not _is_linear(each) for each in given):
            # As where an image is scaled by a ratio of its sides. Z3 would only give up.
            if conditions and self.is_empty(conditions, among, is_bounded=is_bounded):
                return None
            return next(filter(is_met, self._scanned([*required, *itertools.chain(*among)])), None)
        wished = [each for each in wished if self._takes_products or _is_linear(each.expression)]
        wishes = [self._term(each.expression) for each in wished]
        hard = {
            x.get_id() for x, c in zip(wishes, wished, strict=True) if not _is_linear(c.expression)
        }
        wishes += self._ordinary if is_ordinary else []
        with self._assuming(self._all(required), z3.Or(*map(self._all, among), self._context)):
            for _ in range(_RETRIES):
                result, point = self._granting(wishes, hard, is_nearest)
                if point is None or is_met(point):
                    break
                self._solver.add(z3.Or(*(x != point[n] for n, x in self._sizes.items())))
        if point is not None and is_met(point):
            return point
        if result == z3.unsat and not any(_rounds(each.expression) for each in required):
            return None
        return next(filter(is_met, self._scanned(required)), None)

    @functools.cached_property
    def _ordinary(self) -> list[Any]:
        """Wishes for sizes that are neither special nor large, and best of all the example's."""
        pairs = [(size, self._space.start[name]) for name, size in self._sizes.items()]
        wishes = [size <= max(2**24, start) for size, start in pairs]
        wishes += [size >= least for least in (1, 2) for size, _ in pairs]
        wishes += [2 * size >= start for size, start in pairs]
        wishes += [size <= factor * (start + 16) for factor in (256, 4) for size, start in pairs]
        return wishes + [size == start for size, start in pairs]

    def _granting(
        self, wishes: Sequence[Any], hard: set[int], is_nearest: bool
    ) -> tuple[Any, Point | None]:
        """Of the wishes that clash, the least wanted goes."""
        left = list(wishes)
        while (result := self._check(*left)) != z3.sat:
            clash = {x.get_id() for x in self._solver.unsat_core()} if result == z3.unsat else None
            if not left or clash == set():
                return result, None
            if clash is None:
                self._takes_products = False
                easy = [each for each in left if each.get_id() not in hard]
                left = easy if len(easy) < len(left) else left[: len(left) // 4]
            else:
                left.pop(max(n for n, wish in enumerate(left) if wish.get_id() in clash))
        point = self._point()
        for name, size in self._sizes.items() if is_nearest else ():
            start, least = self._space.start[name], 0
            while least < (distance := abs(point[name] - start)):
                middle = (least + distance) // 2
                if self._check(*left, size >= start - middle, size <= start + middle) == z3.sat:
                    point = self._point()
                else:
                    least = middle + 1
            left.append(size == point[name])
        return result, point

    def _scanned(self, required: Sequence[Condition]) -> Iterator[Point]:
        start = self._space.start
        names = sorted({name for each in on_sizes(required) for name in each.names})
        for moved in (*([name] for name in names), names) if names else ():
            for size in sorted(_SCANNED, key=lambda n: (n == 0, abs(n - start[moved[0]]))):
                yield {**start, **dict.fromkeys(moved, size)}

    def count(self, region: Sequence[Condition], terms: Sequence[sympy.Basic], most: int) -> float:
        """How many combinations of values some terms take in a region. Infinite above `most`."""
        watched = list(map(self._term, terms))
        with self._assuming(self._all(self._required(region, True))):
            for found in itertools.count():
                if (result := self._check()) != z3.sat or found == most:
                    return found if result == z3.unsat else math.inf
                model = self._solver.model()
                others = (each != model.eval(each, True) for each in watched)
                self._solver.add(z3.Or(*others, self._context))
        raise AssertionError
