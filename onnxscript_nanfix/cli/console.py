"""What the commands share: progress, reports, and the options for a runtime and an output."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.comparing.report import Report
from onnxscript_nanfix.files import programs, saving
from onnxscript_nanfix.runtimes import Runtime
from onnxscript_nanfix.runtimes.registry import get_runtime

_SECONDS_BETWEEN_LINES = 5


def _as_lines(stream: TextIO | None) -> Callable[[str], None]:
    """For a pipe or a log. Short work prints none."""
    start = last = time.monotonic()

    def show_step(step: str) -> None:
        nonlocal last
        if stream and (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
            last = now
            print(f"[{now - start:.0f} s] {printable(step)}", file=stream)

    return show_step


@contextlib.contextmanager
def progress(*, in_a_pipe: bool = False) -> Iterator[Callable[[str], None]]:
    console = Console(file=sys.stderr)
    if not console.is_terminal:
        yield _as_lines(sys.stderr if in_a_pipe else None)
        return
    columns = (BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task("loading the model", total=None)
        yield lambda step: bar.update(task, description=printable(step))


def show(report: Report, *, as_json: bool) -> int:
    """Print a report, and give the exit status for it."""
    if as_json:
        print(report.to_json())
    else:
        Console(highlight=False).print(report, soft_wrap=True)
    return 0 if report.ok else 1 if report.findings else 2


def runtime(name: str) -> Runtime:
    return get_runtime(programs.function(name) if ":" in name else name)


def destination(
    arguments: argparse.Namespace, data: dict[str, Path], also_read: Iterable[Path] = ()
) -> Path | None:
    source, output = arguments.model, arguments.output
    if arguments.in_place:
        if output is not None and not saving.is_same(source, output):
            raise ValueError("--in-place can't be combined with another output file.")
        return source
    if output is None:
        if not arguments.dry_run:
            raise ValueError("Give -o FILE, --in-place or --dry-run.")
        return None
    saving.check_destination(output)
    read = (source, *data.values(), *also_read)
    saving.refuse_overwriting(output, read, data=bool(data), advice=", or use --in-place")
    return output
