"""The declaration of a fix, from which the table, the listing, the docs and two tests derive."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

_Translation = TypeVar("_Translation", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Witness:
    """An input that is right with the fix and wrong without it."""

    # Python over `torch`, `F` (torch.nn.functional) and the inputs' names.
    expression: str
    # Nested lists. Those with a float in them take `dtype`.
    inputs: Mapping[str, Any]
    dtype: str = "float32"


@dataclasses.dataclass(frozen=True, eq=False)
class Fix:
    """One kind of fault, and the overloads that are translated anew to mend it."""

    name: str
    # What goes wrong without it.
    summary: str
    # The largest error of a finite result, in units in the last place.
    budget_ulp: int
    witness: Witness
    # Whether it is on only with `exact=True`.
    exact: bool = False
    # "portable" if it is on only for other targets than the default one.
    target: str | None = None
    # Calls on two tensors `x` and `y` that reach its overloads, for the tests.
    _cases: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    # None stands for the stock translation, run under the tracer.
    _translations: dict[str, Callable[..., Any] | None] = dataclasses.field(
        default_factory=dict, repr=False
    )

    @property
    def overloads(self) -> tuple[str, ...]:
        """Names such as "aten::xlogy.Tensor"."""
        return tuple(self._translations)


DECLARED: dict[str, Fix] = {}


def declare(
    name: str,
    summary: str,
    witness: Witness,
    *,
    ulp: int,
    exact: bool = False,
    target: str | None = None,
    cases: Iterable[str] = (),
) -> Fix:
    if name in DECLARED:
        raise ValueError(f"The fix {name!r} is declared twice.")
    DECLARED[name] = Fix(name, summary, ulp, witness, exact, target, tuple(cases))
    return DECLARED[name]


def translates(fix: Fix, *overloads: str) -> Callable[[_Translation], _Translation]:
    """Make a function the translation of these overloads. The namespace defaults to aten."""

    def register(function: _Translation) -> _Translation:
        _claim(fix, overloads, function)
        return function

    return register


def retraces(fix: Fix, *overloads: str) -> None:
    """Keep the stock translation of these overloads, for which the tracer's care is the cure."""
    _claim(fix, overloads, None)


def translations(fix: Fix) -> Mapping[str, Callable[..., Any] | None]:
    return fix._translations


def _claim(fix: Fix, overloads: tuple[str, ...], function: Callable[..., Any] | None) -> None:
    for overload in overloads:
        name = overload if "::" in overload else f"aten::{overload}"
        for owner in DECLARED.values():
            # A fix for `exact` or for one target may take an overload over from a default one.
            if name in owner._translations and (owner.exact, owner.target) == (
                fix.exact,
                fix.target,
            ):
                raise ValueError(f"{name} already belongs to the fix {owner.name!r}.")
        fix._translations[name] = function
