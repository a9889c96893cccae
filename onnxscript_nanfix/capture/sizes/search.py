"""Find sizes on the other side of a condition."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Collection, Iterator, Sequence

import sympy

from onnxscript_nanfix.capture.sizes.conditions import Condition, Point, all_hold

_SMALL = range(130)
_RANDOM_TRIES = 3000


@functools.lru_cache(4096)
def _orders(expression: sympy.Basic) -> list[Condition]:
    """For each comparison in an expression, whether its left side is the smaller."""
    relations = expression.atoms(sympy.core.relational.Relational)
    return [Condition(sympy.Lt(each.lhs, each.rhs, evaluate=False)) for each in relations]


@functools.lru_cache(4096)
def _numbers(expression: sympy.Basic) -> list[int]:
    return [abs(int(each)) for each in expression.atoms(sympy.Integer)]


def _is_exponent(name: str, condition: Condition) -> bool:
    powers = (
        each for each in condition.expression.atoms(sympy.Function) if "Pow" in str(each.func)
    )
    return any(name in map(str, each.args[1].free_symbols) for each in powers)


def _crossings(order: Condition, name: str, point: Point) -> Iterator[int]:
    """The sizes of one variable at which a comparison turns, found by doubling and halving."""

    def at(size: int) -> bool:
        return order.holds({**point, name: size})

    for low, high in itertools.pairwise(2**power for power in range(7, 41)):
        if (before := at(low)) != at(high):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if at(middle) == before else (low, middle)
            yield high


def sizes(name: str, conditions: Sequence[Condition], point: Point) -> list[int]:
    """All that are worth a look: the nearest first, and 0 last."""
    centres = {point[name]}
    for condition in (each for each in conditions if name in each.names):
        if _is_exponent(name, condition):
            centres = set()
            break
        centres.update(each * n for each in _numbers(condition.expression) for n in (1, 2))
        for order in _orders(condition.expression):
            centres.update(_crossings(order, name, point))
    near = (size for centre in centres for size in range(max(centre - 16, 0), centre + 33))
    found = {*_SMALL, *near, *(2 * centre + 1 for centre in centres)}
    return sorted(found, key=lambda size: (size == 0, abs(size - point[name]), size))


def _broken(conditions: Sequence[Condition], point: Point) -> int:
    return sum(not each.holds(point) for each in conditions)


def mended(
    point: Point, held: Collection[str], required: Sequence[Condition], wished: Sequence[Condition]
) -> Point | None:
    """With other variables than the held ones moved, as a mask grows with its tokens."""
    held, pending = set(held), [*required, *wished]
    while broken := next((each for each in pending if not each.holds(point)), None):
        is_required, moves = broken in required, {}
        for name in (each for each in broken.names if each not in held):
            kept = [broken, *(c for c in required if name in c.names and c.holds(point))]
            allowed = (size for size in sizes(name, kept, point) if size or is_required)
            points = ({**point, name: size} for size in allowed)
            if moved := next((each for each in points if all_hold(kept, each)), None):
                moves[name] = moved
        if moves:
            name = min(moves, key=lambda each: _broken(pending, moves[each]))
            point = moves[name]
            held.add(name)
        elif is_required:
            return None
        else:
            pending.remove(broken)
    return point


def _along(
    name: str, start: Point, required: Sequence[Condition], wished: Sequence[Condition]
) -> Iterator[Point]:
    """By moving one variable first: just above, just below, to 1, far above, and to 0."""
    own, wishes = ([each for each in group if name in each.names] for group in (required, wished))
    points = [{**start, name: size} for size in sizes(name, own, start)]
    points = [each for each in points if required[0].holds(each)]
    if fitting := [each for each in points if all_hold(own, each)]:
        costs = {each[name]: _broken(wishes, each) for each in fitting}
        least = min((cost for size, cost in costs.items() if size), default=0)
        best = [size for size, cost in costs.items() if cost == least and size]
        above = [size for size in best if size >= start[name]]
        below = [size for size in best if size < start[name]]
        far = [size for size in above if size > 2 * above[0]] or above[-1:]
        # Also where other variables have to follow, as they do in a region that ties them.
        one = [1] if any(each[name] == 1 for each in points) else []
        chosen = [*above[:1], *below[:1], *one, *far[:1], *({0} & costs.keys())]
        points = [{**start, name: size} for size in dict.fromkeys(chosen)]
    found = (mended(each, [name], required, wished) for each in points[:40])
    return itertools.islice(filter(None, found), 5)


def _at_random(
    start: Point, required: Sequence[Condition], wished: Sequence[Condition]
) -> Iterator[Point]:
    """Where several variables have to move at once."""
    names = set(required[0].names)
    for _ in required:
        names.update(name for each in required if names & set(each.names) for name in each.names)
    choices = {name: sorted(sizes(name, required, start)) for name in sorted(names)}
    source = random.Random(0)
    for _ in range(_RANDOM_TRIES if len(names) > 1 else 0):
        # Small sizes are the likeliest to be equal, and the cheapest to try.
        most = source.choice((4, 12, 40, None))
        point = {**start, **{name: source.choice(each[:most]) for name, each in choices.items()}}
        if all_hold(required, point) and (found := mended(point, names, required, wished)):
            yield found


def shrunk(point: Point, required: Sequence[Condition]) -> Point:
    """With each size as small as the conditions allow, but above 1, which is special."""
    for name in point:
        smaller = ({**point, name: size} for size in sorted(sizes(name, required, point)))
        tries = itertools.islice((each for each in smaller if 1 < each[name] < point[name]), 200)
        found = (mended(each, [name], required, ()) for each in tries)
        point = next((p for p in found if p and all(p[n] <= point[n] for n in p)), point)
    return point


def scattered(start: Point, region: Sequence[Condition], count: int) -> Iterator[Point]:
    """Small points of a region, those with a 1 first: shapes that clash elsewhere broadcast."""
    source = random.Random(0)
    ones = [{**start, name: 1} for name in start]
    drawn = [{name: source.randint(1, 12) for name in start} for _ in range(count)]
    found = (mended(each, (), region, ()) for each in (dict.fromkeys(start, 1), *ones, *drawn))
    return itertools.islice(filter(None, found), count)


def beyond(
    condition: Condition, start: Point, region: Sequence[Condition], wished: Sequence[Condition]
) -> list[Point]:
    """A few points of a region that break a condition, those without an empty axis first.

    Args:
        wished: Conditions to keep if that can be done, so that only one thing changes.
    """
    if condition in region:
        return []
    required = [~condition, *region]
    wished = [each for each in wished if each != condition]
    start = mended(start, (), region, ()) or start
    found = [start] if all_hold(required, start) else []
    for name in condition.names:
        found += _along(name, start, required, wished)
    found = found or list(itertools.islice(_at_random(start, required, wished), 4))
    # Two axes that differ may still broadcast, so eager may take only a 1 in the other.
    linked = {name for c in region if set(c.names) & set(condition.names) for name in c.names}
    others = sorted(linked - set(condition.names))
    ones = [{**point, name: 1} for point in found[:1] for name in others]
    found += filter(
        None, (mended(p, linked, required, wished) for p in ones if all_hold(required, p))
    )
    distinct = {tuple(each.items()): each for each in found}.values()
    return sorted(distinct, key=lambda each: each != start and 0 in each.values())
