"""The text of a check: the user's condition, and its line."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Mapping
from typing import Any

import sympy

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.branching.tree import Region
from onnxscript_nanfix.capture.conditions import Condition, as_python, on_sizes, with_names
from onnxscript_nanfix.passes.size_checks import OF_VALUES

_LONGEST = 100


def of_a_condition(condition: Condition, labels: Mapping[str, str]) -> str:
    """In the user's names. What is too long to read is named by its axes."""
    expression: Any = condition.expression
    if isinstance(expression, sympy.core.relational.Relational) and expression.lhs.is_number:
        expression = expression.reversed
    # torch prints a difference as a sum.
    text = re.sub(r"\+ \(\(-1\)\*(\w+)\)", r"- \1", as_python(expression))
    text = text.replace("torch.sym_", "").replace("math.trunc", "int")
    text = re.sub(r"\d+\.\d+", lambda number: repr(float(number[0])), text)
    if len(text) > _LONGEST:
        text = f"some sizes of {', '.join(sorted(condition.names))}"
    # A `Dim` may be named by a number.
    names = {
        name: label if not label[:1].isdigit() else repr(label) for name, label in labels.items()
    }
    return printable(with_names(text, names))


def of_sizes(region: Region, labels: Mapping[str, str]) -> str:
    """Its last condition, and those on the same axes that this doesn't make plain."""
    last = region[-1]
    related = [each for each in on_sizes(region) if each.names & last.names]
    if last.expression.is_Equality and len(last.names) == 1:
        related = [last]
    text = " and ".join(of_a_condition(each, labels) for each in related)
    return text if len(text) <= _LONGEST else of_a_condition(last, labels)


def source_of(region: Region) -> str | None:
    """The line of the last condition that has one."""
    return next((each.source for each in reversed(region) if each.source), None)


def _at(source: str | None) -> str:
    return f", at {printable(os.path.basename(source))}" if source else ""


def _quoted(source: str | None) -> str:
    file, _, number = (source or ":0").rpartition(":")
    line = linecache.getline(file, int(number)).strip()
    # A check's text ends at the first ">>".
    return (
        f": {printable(line)}" if line and len(line) <= _LONGEST and ">>" not in f"{line}>" else ""
    )


def of_a_check(region: Region, labels: Mapping[str, str]) -> str:
    last, source = region[-1], source_of(region)
    if last.decision is not None:
        which = f"other than {last.decision.answer}" if last.is_number else "that go the other way"
        return f"{OF_VALUES}{which}{_at(source)}{_quoted(source)}"
    prefix = "" if len(on_sizes(region)) == len(region) else f"{OF_VALUES}like these where "
    return f"{prefix}{of_sizes(region, labels)}{_at(source)}"


def of_an_assertion(source: str | None) -> str:
    return f"{OF_VALUES}that fail what is assumed{_at(source)}{_quoted(source)}"
