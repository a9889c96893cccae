"""Run repair, diagnose and float16 on each file, and write the table in docs/files.md."""

import argparse
import collections
import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import onnxscript_nanfix as nanfix
from e2e import fusions, pages
from e2e.published.files import FILES
from onnxscript_nanfix import cli

CALIBRATING, SAMPLES, SMALL_ENOUGH = 3, 5, 0.65


def command(*arguments):
    """Its exit status and its JSON. An error is a failure of the session."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.main([*map(str, arguments), "--json"])
    assert status != 2, f"{arguments[0]} stopped with an error"
    return status, json.loads(printed.getvalue())


def assert_same(model, original, inputs, runtime):
    report = nanfix.diagnose(model, inputs, reference=original, runtime=runtime)
    assert report.ok, report


def repaired(source, result, inputs):
    counts = []
    for target in ("onnxruntime", "openvino"):
        _, report = command("repair", source, "-o", result, "--target", target)
        assert not report["skipped"], report["skipped"]
        if target == "onnxruntime":
            lost = fusions.lost(onnx.load(source), onnx.load(result))
            # That node has the very fault which the guard of a Sigmoid is for.
            assert lost.keys() <= {"FusedConv Sigmoid"}, lost
        counts.append(str(len(report["changed"])))
        try:
            nanfix.diagnose(source, inputs[:1], reference=source, runtime=target)
        except Exception:
            assert target == "openvino"
            counts[-1] = "it doesn't run the original"
        else:
            assert_same(result, source, inputs, target)
    return counts


def diagnosed(source, inputs):
    status, report = command("diagnose", source, "--inputs", *inputs)
    found = (f"{each['op']}: {each['effect']}" for each in report["findings"])
    # An int8 file loses accuracy in earnest, which is no false alarm.
    assert not status or all(each["costs"] for each in report["findings"]), list(found)
    return "quantization" if status else "nothing"


def converted(source, result, seen, unseen):
    start = time.perf_counter()
    status, report = command("float16", source, "-o", result, "--inputs", *seen)
    seconds = f"{time.perf_counter() - start:.0f}"
    unreached = [note.rstrip(".") for note in report["notes"] if note.startswith("Left as it is")]
    kept = collections.defaultdict(collections.Counter)
    for each in report["float32"]:
        kept[each["reason"]][each["op_type"]] += 1
    reasons = [
        f"{', '.join(op for op, _ in ops.most_common(3))}, since {why}" for why, ops in kept.items()
    ]
    reasons = "; ".join(unreached + reasons)
    if status:
        return ["not converted", "", seconds, reasons]
    assert_same(result, source, unseen, "strict")
    size, share = result.stat().st_size / source.stat().st_size, report["matrix_work_in_float16"]
    share = "" if share is None else f"{share:.0%}"
    return [f"{size:.2f}", share, seconds, reasons * (size > SMALL_ENOUGH)]


def row(file, downloads, folder):
    source, result = file.fetch(downloads), folder / "result.onnx"
    inputs = [folder / f"{number}.npz" for number in range(SAMPLES)]
    for number, path in enumerate(inputs):
        np.savez(path, **file.sample(number))
    seen, unseen = inputs[:CALIBRATING], inputs[CALIBRATING:]
    cells = [*repaired(source, result, unseen), diagnosed(source, unseen)]
    return [file.name, file.producer, *cells, *converted(source, result, seen, unseen)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="some of the files (default: all, and the docs)")
    parser.add_argument("--downloads", type=Path, required=True, help="a folder that keeps them")
    arguments, rows, failures = parser.parse_args(), [], 0
    arguments.downloads.mkdir(parents=True, exist_ok=True)
    for file in (each for each in FILES if each.name in (arguments.names or [each.name])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows.append(row(file, arguments.downloads, Path(folder)))
                print(*rows[-1], sep=" | ", flush=True)
            except AssertionError as error:
                failures += 1
                print(f"{file.name} failed: {error}", flush=True)
    if not (arguments.names or failures):
        header = ["File", "Made by", "Nodes repaired", "For OpenVINO", "`diagnose` finds"]
        header += ["Size in float16", "Matrix work", "Seconds", "What had to stay"]
        table = pages.table(header, rows)
        pages.write_section("files.md", "published", f"{table}\n\nMeasured on {pages.hardware()}.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
