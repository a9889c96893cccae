"""Turning errors and names from a user's model into one line of plain text."""

from __future__ import annotations

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str) -> str:
    """Text with control characters escaped, so that it can't drive a terminal or forge a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def first_line(error: BaseException) -> str:
    lines = _COLOUR.sub("", str(error)).strip().splitlines()
    return printable(lines[0].strip()) if lines else type(error).__name__


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error
