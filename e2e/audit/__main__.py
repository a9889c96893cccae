"""Run the audit. It fails on harm, and on a difference that is not listed."""

import argparse
import collections
import os
import re
import subprocess
import sys

import onnxscript_nanfix as nanfix
from e2e import pages
from e2e.audit import judge, known_differences, samples
from e2e.audit.runner import Job, Runner, versions

VERDICTS = {
    "agrees": "Agree",
    "refuses": "Refuse a size",
    "differs": "Give another answer",
    "fails": "Fail to export, load or run",
}
DOORS = ["export", "table"]
# The switches of ATen, oneDNN and MKL. The last two have nothing below SSE4.
KERNELS = {
    name: dict(
        zip(
            ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"),
            values,
            strict=True,
        )
    )
    for name, values in {
        "avx2": ("avx2", "AVX2", "AVX2"),
        "none": ("default", "SSE41", "SSE4_2"),
    }.items()
}


def overridden():
    """The OpInfo operators that are named after an overload in the table."""

    def stem(name):
        return re.sub(r"^_+|special_|linalg_|_", "", name)

    packets = {
        stem(re.split(r"::|\.", each)[1]) for fix in nanfix.fixes() for each in fix.overloads
    }
    return [
        name
        for name, info in samples.operators().items()
        if not name.startswith("masked.") and stem(info.name.rpartition(".")[2]) in packets
    ]


def problems(pairs, results, door, target):
    for name, dtype in pairs:
        fixed = results[Job(name, dtype, door)]
        stock = results.get(Job(name, dtype, "stock"))
        is_wrong = judge.verdict(fixed) in ("differs", "fails")
        if fixed["unguarded"]:
            yield f"unguarded: {name}, {dtype}: {fixed['unguarded']}"
        elif stock and judge.verdict(stock) == "agrees" and is_wrong:
            yield f"harmed: {name}, {dtype}: {judge.harms(stock, fixed)}"
        elif stock and (
            harms := known_differences.unexplained(name, dtype, judge.harms(stock, fixed))
        ):
            yield f"harmed: {name}, {dtype}: {harms}"
        elif stock and (lost := judge.lost_axes(stock, fixed)):
            yield f"harmed: {name}, {dtype}: {lost} dynamic axes came out fixed"
        elif door == "table":
            continue  # The list is of export()'s differences. The table must only do no harm.
        elif cases := known_differences.unexplained(name, dtype, fixed["differs"]):
            yield f"not listed: {name}, {dtype}: {cases}"
        elif target == "onnxruntime" and (cases := known_differences.stale(name, dtype, fixed)):
            yield f"listed, but no longer different: {name}, {dtype}: {cases}"


def _names(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def write_page(pairs, results):
    verdicts = {job: judge.verdict(result) for job, result in results.items()}
    counts = collections.Counter(
        (job.dtype, job.door, verdict) for job, verdict in verdicts.items()
    )
    rows = [
        [dtype, label, *(counts[dtype, door, verdict] for verdict in VERDICTS)]
        for dtype in samples.DTYPES
        for door, label in (("stock", "stock"), ("export", "`export()`"), ("table", "the table"))
    ]
    header = ["dtype", "Exporter", *VERDICTS.values()]
    setup = f"With {versions()}, on {pages.hardware()}."
    pages.write_section("conformance.md", "totals", f"{pages.table(header, rows)}\n\n{setup}")

    rows = [
        [
            _names(name for name, _, _ in known_differences.cases_of(entry)),
            len(list(known_differences.cases_of(entry))),
            known_differences.REASONS[entry["reason"]],
            entry["evidence"],
        ]
        for entry in known_differences.entries()
    ]
    pages.write_section(
        "conformance.md",
        "differences",
        pages.table(["Operators", "Cases", "Reason", "Evidence"], rows),
    )

    unspecified = collections.defaultdict(list)
    for job, result in results.items():
        for reason in result["unspecified"].values() if job.door == "export" else ():
            unspecified[reason].append(job.name)
    rows = [[reason, len(names), _names(names)] for reason, names in sorted(unspecified.items())]
    pages.write_section(
        "conformance.md", "unspecified", pages.table(["Evidence", "Cases", "Operators"], rows)
    )

    rows = [
        [f"`{job.name}`", len(result["refuses"]), len(judge.harms(stock, result, ["refuses"]))]
        for job, result in results.items()
        if job.door == "export" and result["refuses"]
        for stock in [results[job._replace(door="stock")]]
    ]
    header = ["Operator", "Cases", "Of which the stock export is right"]
    pages.write_section("conformance.md", "refusals", pages.table(header, sorted(rows)))

    failing = collections.defaultdict(list)
    for name, dtype in pairs:
        if verdicts[Job(name, dtype, "export")] == "fails":
            failing[name].append(dtype)
    by_dtypes = collections.defaultdict(list)
    for name, dtypes in sorted(failing.items()):
        by_dtypes["all" if dtypes == samples.dtypes_of(name) else ", ".join(dtypes)].append(
            f"`{name}`"
        )
    rows = [[dtypes, ", ".join(names)] for dtypes, names in sorted(by_dtypes.items())]
    pages.write_section("conformance.md", "failures", pages.table(["dtype", "Operators"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "operators", nargs="*", help="OpInfo names (default: all, and write the docs)"
    )
    parser.add_argument("--overridden", action="store_true", help="only those in the table")
    parser.add_argument("--dtypes", nargs="+", choices=samples.DTYPES, default=samples.DTYPES)
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=DOORS)
    parser.add_argument("--kernels", choices=KERNELS, help="hold eager to these vector extensions")
    parser.add_argument("--provider", default="CPUExecutionProvider")
    parser.add_argument("--results", default=".audit", help="where results are kept, to resume")
    arguments = parser.parse_args()
    if arguments.kernels and not KERNELS[arguments.kernels].items() <= os.environ.items():
        # Each library reads its switch once, and torch is loaded by now.
        command = [sys.executable, "-m", __package__, *sys.argv[1:]]
        return subprocess.call(command, env=os.environ | KERNELS[arguments.kernels])
    chosen = arguments.operators or (overridden() if arguments.overridden else None)
    if unknown := set(chosen or ()) - set(samples.operators()):
        parser.error(f"unknown operators: {', '.join(sorted(unknown))}")

    pairs = [(name, d) for name in chosen or samples.operators() for d in samples.dtypes_of(name)]
    pairs, target = [pair for pair in pairs if pair[1] in arguments.dtypes], arguments.target
    doors = arguments.doors
    is_whole = (target, arguments.dtypes, doors) == ("onnxruntime", samples.DTYPES, DOORS)
    is_partial = chosen or arguments.kernels or not is_whole
    runner = Runner(arguments.results, target, arguments.provider)
    results = runner.run([Job(*pair, door) for door in doors for pair in pairs])
    # To rule out harm, stock is needed only where ours doesn't agree or may have fixed an axis.
    doubtful = [
        (name, dtype)
        for name, dtype in pairs
        if dtype == "dynamic"
        or any(judge.verdict(results[Job(name, dtype, door)]) != "agrees" for door in doors)
    ]
    results |= runner.run([Job(*pair, "stock") for pair in (doubtful if is_partial else pairs)])
    if not is_partial:
        write_page(pairs, results)

    found = [f"{door}, {each}" for door in doors for each in problems(pairs, results, door, target)]
    passed = len(pairs) * len(doors) - len(found)
    print(*found, f"{passed} passed, {len(found)} failed", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
