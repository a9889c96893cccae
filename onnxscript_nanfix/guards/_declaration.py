"""The declaration of a guard, from which its use and its tests derive."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

_Cure = TypeVar("_Cure", bound=Callable[..., Any])
X, Y = "x", "y"
# Saved targets hold these names, so they must not change.
SYMPTOMS = {
    "nan": "wrong where an input holds a NaN",
    "inf": "wrong where an input holds an infinity",
    "finite": "grossly wrong on finite inputs",
    "digits": "inaccurate",
    "missing": "there is no kernel",
    "zero": "a product with a constant 0 is taken for 0",
    "bound": "wrong where a bound is NaN",
    "ties": "equal elements lose their order",
    "long_ties": "equal elements lose their order on a long axis",
    "empty": "raises, or is wrong, over an empty axis",
    "stray": "gives an index out of range where all elements are infinite",
    "offset": "loses digits where all elements are far from 0",
    "pairs": "wrong for an odd number of elements",
    "single": "wrong for a single pixel",
    "mask": "takes a very low finite mask for -inf",
    "wraps": "a large value wraps around",
    "spreads": "a NaN among the weights reaches too far",
    "hang": "never returns, or may not, once it meets a NaN",
}
# Those of `targets/presumed.py`, which no file holds. "race": threads lose each other's updates.
# "tail": 0 in place of a subnormal result, which is cured only where that can be seen.
PRESUMED = ("race", "tail")


@dataclasses.dataclass(frozen=True, eq=False)
class Witness:
    """One node and its right outputs, by the specification and, where that is silent, by NumPy."""

    # From X, and Y if there is one, to the output, or to a tuple with None for any. Floats are
    # given in float64.
    right: Callable[..., Any]
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # X and Y are inputs, and None is left out. The others are constants; floats take X's dtype.
    inputs: Sequence[Any] = (X,)
    # An input on which every digit counts. By default there are several of the shape [1, rows,
    # length], with a NaN at every position and with infinities, and a function reshapes those.
    x: Any = None
    # Those in which it is tried, if not every float.
    dtypes: Collection[ir.DataType] | None = None
    # What any wrong result shows, if that doesn't go by the input.
    symptom: str | None = None
    # For an input that a runtime may refuse in any node. If it refuses this too, there is no fault.
    control: Witness | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    op_type: str
    # Saved targets hold it, so it must not change.
    name: str
    symptoms: frozenset[str]
    cure: Callable[..., Any]
    dtypes: Collection[ir.DataType] | None
    handles: Callable[..., bool]
    costly: Collection[ir.DataType]
    last: bool


GUARDS: dict[str, list[Guard]] = {}
WITNESSES: dict[str, list[Witness]] = {}
# By operator, symptoms with the test of whether a node can show them.
_LIMITS: dict[str, list[tuple[frozenset[str], Callable[..., bool]]]] = {}


def examine(op_type: str, *witnesses: Witness) -> None:
    """Have `measure()` try an operator."""
    for witness in witnesses:
        if witness not in WITNESSES.setdefault(op_type, []):
            WITNESSES[op_type].append(witness)


def limit(op_type: str, symptoms: str, when: Callable[..., bool]) -> None:
    """Say which nodes can show these symptoms at all, given their inputs and attributes."""
    _LIMITS.setdefault(op_type, []).append((frozenset(symptoms.split()), when))


def guard(
    op_type: str,
    symptoms: str,
    *witnesses: Witness,
    name: str,
    when: Callable[..., bool] | None = None,
    dtypes: Collection[ir.DataType] | None = None,
    handles: Callable[..., bool] = lambda *_, **__: True,
    costly: Collection[ir.DataType] = (),
    last: bool = False,
) -> Callable[[_Cure], _Cure]:
    """Make a formula the cure of an operator. Declare the cheaper of two cures first.

    The cure takes the node's inputs and attributes, and may use the operator itself.

    Args:
        symptoms: Some of `SYMPTOMS` and `PRESUMED`.
        name: What saved targets call the cure.
        when: A `limit` on all of the symptoms.
        dtypes: Those that the cure takes, if not every float.
        handles: Given the inputs and attributes, whether the cure takes such a node.
        costly: The dtypes in which it is applied only where the error can be seen, or with
            `exact=True`.
        last: Whether it is taken only if no other cure of the operator will do, or inside one.
    """

    def register(cure: _Cure) -> _Cure:
        cured = frozenset(symptoms.split())
        declared = Guard(op_type, name, cured, cure, dtypes, handles, costly, last)
        GUARDS.setdefault(op_type, []).append(declared)
        examine(op_type, *witnesses)
        if when:
            limit(op_type, symptoms, when)
        return cure

    return register


def costly(op_type: str, dtype: ir.DataType) -> set[str]:
    """The symptoms that are cured only where they can be seen, or with `exact=True`."""
    return {s for each in GUARDS.get(op_type, ()) if dtype in each.costly for s in each.symptoms}


def possible(
    op_type: str, symptoms: set[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> set[str]:
    """Those of the symptoms that a node with these inputs and attributes can show."""
    for limited, when in _LIMITS.get(op_type, ()):
        if limited & symptoms and not when(*args, **kwargs):
            symptoms = symptoms - limited
    return symptoms


def choose(
    op_type: str,
    symptoms: set[str],
    dtype: ir.DataType | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    failed: Collection[str],
) -> Guard | None:
    """The guard that cures the most of the symptoms, of those that haven't failed."""
    fitting = (each for each in GUARDS.get(op_type, ()) if not each.dtypes or dtype in each.dtypes)
    useful = [
        each
        for each in fitting
        if each.symptoms & symptoms and each.name not in failed and each.handles(*args, **kwargs)
    ]
    return max(useful, key=lambda g: (not g.last, len(g.symptoms & symptoms)), default=None)
