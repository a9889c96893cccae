"""The declaration of a guard, from which its use and its tests derive."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

_Cure = TypeVar("_Cure", bound=Callable[..., Any])
X, Y = "x", "y"
# "nan" and "inf": wrong where an input holds one. "finite": grossly wrong on finite inputs, as with
# a NaN that is made or missing. "digits": inaccurate. "missing": there is no kernel. "zero": a
# product with a constant 0 is taken for 0. "bound": wrong where a bound is NaN. "ties": equal
# elements are ranked in another order than that of their indices.
SYMPTOMS = ("nan", "inf", "finite", "digits", "missing", "zero", "bound", "ties")
# Those of `targets/presumed.py`, which no file holds. "race": threads lose each other's updates.
# "tail": 0 in place of a subnormal result, which is cured only where that can be seen.
# "long_ties", of `targets/read.py`: "ties", but only on long axes.
PRESUMED = ("race", "tail", "long_ties")


@dataclasses.dataclass(frozen=True, eq=False)
class Witness:
    """One node and its right outputs, by the specification and, where that is silent, by NumPy."""

    # From X, and Y if there is one, in float64 to the output, or to a tuple with None for any.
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


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    op_type: str
    # Saved targets hold it, so it must not change.
    name: str
    symptoms: frozenset[str]
    cure: Callable[..., Any]
    when: Callable[..., bool] | None
    dtypes: Collection[ir.DataType] | None
    handles: Callable[..., bool]
    costly: Collection[ir.DataType]
    last: bool


GUARDS: dict[str, list[Guard]] = {}
WITNESSES: dict[str, list[Witness]] = {}


def examine(op_type: str, *witnesses: Witness) -> None:
    """Have `measure()` try an operator."""
    for witness in witnesses:
        if witness not in WITNESSES.setdefault(op_type, []):
            WITNESSES[op_type].append(witness)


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
        when: Given the inputs and attributes, whether a node can show the symptoms at all.
        dtypes: Those that the cure takes, if not every float.
        handles: Given the inputs and attributes, whether the cure takes such a node.
        costly: The dtypes in which it is applied only where the error can be seen, or with
            `exact=True`.
        last: Whether it is taken only if no other cure of the operator will do, or inside one.
    """

    def register(cure: _Cure) -> _Cure:
        cured = frozenset(symptoms.split())
        declared = Guard(op_type, name, cured, cure, when, dtypes, handles, costly, last)
        GUARDS.setdefault(op_type, []).append(declared)
        examine(op_type, *witnesses)
        return cure

    return register


def costly(op_type: str, dtype: ir.DataType) -> set[str]:
    """The symptoms that are cured only where they can be seen, or with `exact=True`."""
    return {s for each in GUARDS.get(op_type, ()) if dtype in each.costly for s in each.symptoms}


def possible(
    op_type: str, symptoms: set[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> set[str]:
    """Those of the symptoms that a node with these inputs and attributes can show."""
    limited = (each for each in GUARDS.get(op_type, ()) if each.when and each.symptoms & symptoms)
    ruled_out = (each.symptoms for each in limited if each.when and not each.when(*args, **kwargs))
    return symptoms.difference(*ruled_out)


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
