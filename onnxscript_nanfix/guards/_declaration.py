"""The declaration of a guard, from which its use and its tests derive."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

_Cure = TypeVar("_Cure", bound=Callable[..., Any])
X = "x"


@dataclasses.dataclass(frozen=True, eq=False)
class Witness:
    """One node and its right outputs, by the specification and, where that is silent, by NumPy."""

    # From the input in float64 to the output, or to a tuple of them.
    right: Callable[[Any], Any]
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # X is the input, and None is left out. The others are constants; floats take X's dtype.
    inputs: Sequence[Any] = (X,)
    # By default, rows with a NaN at every position and rows of infinities, as [1, rows, 17].
    x: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    op_type: str
    symptoms: frozenset[str]
    witnesses: tuple[Witness, ...]
    cure: Callable[..., Any]
    when: Callable[..., bool] | None
    dtypes: Collection[ir.DataType] | None
    handles: Callable[..., bool]


GUARDS: dict[str, list[Guard]] = {}


def guard(
    op_type: str,
    symptoms: str,
    *witnesses: Witness,
    when: Callable[..., bool] | None = None,
    dtypes: Collection[ir.DataType] | None = None,
    handles: Callable[..., bool] = lambda *_, **__: True,
) -> Callable[[_Cure], _Cure]:
    """Make a formula the cure of an operator. Of two that would do, the earlier is taken.

    The cure takes the node's inputs and attributes, and may use the operator itself.

    Args:
        symptoms: Some of "nan" (a NaN is lost or made), "inf" (an infinity is mishandled),
            "digits" (a finite result is inaccurate) and "missing" (there is no kernel).
        when: Given the inputs and attributes, whether a node can show the symptoms at all.
        dtypes: Those that the cure takes, if not every float.
        handles: Given the inputs and attributes, whether the cure takes such a node.
    """

    def register(cure: _Cure) -> _Cure:
        declared = Guard(
            op_type, frozenset(symptoms.split()), witnesses, cure, when, dtypes, handles
        )
        GUARDS.setdefault(op_type, []).append(declared)
        return cure

    return register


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
) -> Guard | None:
    """The guard that cures the most of the symptoms."""
    fitting = (each for each in GUARDS.get(op_type, ()) if not each.dtypes or dtype in each.dtypes)
    useful = [
        each for each in fitting if each.symptoms & symptoms and each.handles(*args, **kwargs)
    ]
    return max(useful, key=lambda each: len(each.symptoms & symptoms), default=None)
