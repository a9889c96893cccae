"""`onnxscript-nanfix repair`."""

from __future__ import annotations

import argparse
import collections
import json
from pathlib import Path

import onnx

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.cli import console
from onnxscript_nanfix.files import loading, saving, soundness
from onnxscript_nanfix.passes.guard import COSTLY, INEXACT, QUIET, UNKNOWN, UNTESTED, Entry
from onnxscript_nanfix.repairing import Settings, repair_in_place
from onnxscript_nanfix.targets import get_target

_LIMIT = (
    "Repair can't restore a constant that an exporter has already deleted, such as an epsilon. "
    "For that, export the model again."
)


def _counted(entries: list[Entry]) -> str:
    counts = collections.Counter(entry.op_type for entry in entries)
    return ", ".join(f"{count} {op_type}" for op_type, count in sorted(counts.items()))


def _save(model: onnx.ModelProto, path: Path, data: dict[str, Path]) -> None:
    def write(scratch: Path) -> None:
        saving.write_proto(model, scratch, data)
        soundness.check(loading.parse(scratch), "Nothing was written, since the result")

    saving.save_atomically(path, write)


def run(arguments: argparse.Namespace) -> int:
    model = loading.load_proto(arguments.model)
    data = loading.data_files(model, arguments.model)
    with loading.files_read() as read:
        target = get_target(arguments.target)
    written = console.destination(arguments, data, read)
    folder = arguments.model.absolute().parent
    settings = Settings(target, arguments.exact, arguments.assume_finite, folder)
    entries, notes = repair_in_place(model, settings)
    changed = [entry for entry in entries if entry.reason is None]
    skipped = [entry for entry in entries if entry.reason not in QUIET]
    if costly := [entry for entry in entries if entry.reason == COSTLY]:
        notes.append(f"Left {_counted(costly)}, which can lose digits: --exact cures them.")
    if inexact := [entry for entry in entries if entry.reason == INEXACT]:
        notes.append(f"Left {_counted(inexact)}, which can lose digits: nothing cures them.")
    if untested := [entry for entry in entries if entry.reason == UNTESTED]:
        notes.append(f"Not examined: {_counted(untested)}. The target ran none in that dtype.")
    if unknown := [entry for entry in entries if entry.reason == UNKNOWN]:
        notes.append(f"Not examined: {_counted(unknown)}. Repair knows nothing of these operators.")
    notes.append(_LIMIT)

    if arguments.dry_run or (arguments.in_place and not (changed or arguments.assume_finite)):
        written = None
    if written is not None:
        # In place, the data files stay where they are.
        _save(model, written, {} if arguments.in_place else data)

    if arguments.json:
        report = {
            "target": arguments.target,
            "output": written and str(written),
            "changed": [{"op_type": e.op_type, "node": e.node, "where": e.where} for e in changed],
            "skipped": [vars(entry) for entry in skipped],
            "notes": notes,
        }
        print(json.dumps(report, indent=2))
        return 0
    verb = "Would replace" if arguments.dry_run else "Replaced"
    lines = [f"{verb} {_counted(changed)}." if changed else "No node needs replacing."]
    lines = [] if entries and not changed else lines
    lines += [f"Skipped {e.op_type} {e.node!r} in {e.where!r}: {e.reason}." for e in skipped]
    lines += [f"Wrote {written}."] if written else []
    print(*map(printable, lines + notes), sep="\n")
    return 0
