"""`onnxscript-nanfix list`."""

from __future__ import annotations

import argparse

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from onnxscript_nanfix.ops import fixes


def run(_: argparse.Namespace) -> int:
    console = Console(highlight=False)
    for fix in fixes():
        condition = "exact=True" if fix.exact else fix.target and f"a target like {fix.target!r}"
        note = f" (only with {condition})" if condition else ""
        heading = Text.assemble((fix.name, "bold"), f"{note}: {fix.summary}")
        overloads = Text(", ".join(fix.overloads), "dim")
        if console.is_terminal:
            console.print(heading, Padding.indent(overloads, 4))
        else:
            # Unwrapped, for grep.
            console.print(heading, Text("    ") + overloads, sep="\n", soft_wrap=True)
    return 0
