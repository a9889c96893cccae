"""`onnxscript-nanfix repair`."""

from __future__ import annotations

import argparse
import collections
import json
import shutil
from pathlib import Path

import onnx

from onnxscript_nanfix import _loading, _saving
from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.passes import protos
from onnxscript_nanfix.passes.repair import Entry, repair_in_place

_LIMIT = (
    "Repair can't restore a constant that an exporter has already deleted, such as an epsilon. "
    "For that, export the model again."
)
# Runtimes map data from offsets that are multiples of the largest page size.
_ALIGNMENT = 1 << 16


def _data_files(model: onnx.ModelProto, path: Path) -> dict[str, Path]:
    locations = (_loading.data_span(tensor)[0] for tensor in protos.external_tensors(model))
    return {location: path.parent / location for location in locations}


def _same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)


def _destination(arguments: argparse.Namespace, data: dict[str, Path]) -> Path | None:
    source, output = arguments.model, arguments.output
    if arguments.in_place:
        if output is not None and not _same(source, output):
            raise ValueError("--in-place can't be combined with another output file.")
        return source
    if output is None:
        if not arguments.dry_run:
            raise ValueError("Give -o FILE, --in-place or --dry-run.")
        return None
    _saving.check_destination(output)
    for written in (output, output.with_name(f"{output.name}.data"))[: 2 if data else 1]:
        if any(_same(written, read) for read in (source, *data.values())):
            raise ValueError(
                f"Writing {written} would overwrite the input or its data. "
                "Choose another output, or use --in-place."
            )
    return output


def _write(model: onnx.ModelProto, path: Path, data: dict[str, Path]) -> None:
    """Write a model, streaming the given data files into one beside it."""
    if data:
        starts = {}
        with path.with_name(f"{path.name}.data").open("wb") as combined:
            for location, file in data.items():
                alignment = _ALIGNMENT if file.stat().st_size > _ALIGNMENT else 64
                starts[location] = combined.seek(-(-combined.tell() // alignment) * alignment)
                with file.open("rb") as part:
                    shutil.copyfileobj(part, combined)
        for tensor in protos.external_tensors(model):
            location, offset, length = _loading.data_span(tensor)
            moved = {
                "location": f"{path.name}.data",
                "offset": starts[location] + offset,
                "length": length,
            }
            # A checksum is that of the whole file, which is now another.
            del tensor.external_data[:]
            for key, value in moved.items():
                tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def _print(changed: list[Entry], skipped: list[Entry], written: Path | None, dry_run: bool) -> None:
    counts = collections.Counter(entry.op_type for entry in changed)
    verb = "Would replace" if dry_run else "Replaced"
    listed = ", ".join(f"{count} {op_type}" for op_type, count in sorted(counts.items()))
    lines = [f"{verb} {listed}." if changed else "No node needs replacing."]
    lines += [f"Skipped {e.op_type} {e.node!r} in {e.where!r}: {e.reason}." for e in skipped]
    lines += [f"Wrote {written}."] if written else []
    print(*map(printable, lines), _LIMIT, sep="\n")


def run(arguments: argparse.Namespace) -> int:
    model = _loading.load_proto(arguments.model)
    data = _data_files(model, arguments.model)
    written = _destination(arguments, data)
    entries = repair_in_place(model, arguments.target)
    changed = [entry for entry in entries if entry.reason is None]
    skipped = [entry for entry in entries if entry.reason is not None]

    if arguments.dry_run or (arguments.in_place and not changed):
        written = None
    if written is not None:
        # In place, the data files stay where they are.
        copied = {} if arguments.in_place else data
        _saving.save_atomically(written, lambda scratch: _write(model, scratch, copied))

    if arguments.json:
        report = {
            "target": arguments.target,
            "output": written and str(written),
            "changed": [{"op_type": e.op_type, "node": e.node, "where": e.where} for e in changed],
            "skipped": [vars(entry) for entry in skipped],
            "notes": [_LIMIT],
        }
        print(json.dumps(report, indent=2))
    else:
        _print(changed, skipped, written, arguments.dry_run)
    return 0
