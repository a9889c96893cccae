"""Run the audit. It fails on harm, and on a difference that is not listed."""

import argparse
import collections
import re
import sys

import onnxscript_nanfix as nanfix
from e2e import pages
from e2e.audit import judge, known_differences, samples
from e2e.audit.runner import Job, Runner, versions

VERDICTS = ("agrees", "differs", "fails")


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


def problems(pairs, results, target):
    for name, dtype in pairs:
        fixed = results[Job(name, dtype, target)]
        stock = results.get(Job(name, dtype, "stock"))
        if fixed["unguarded"]:
            yield f"unguarded: {name}, {dtype}: {fixed['unguarded']}"
        elif stock and judge.verdict(stock) == "agrees" and judge.verdict(fixed) != "agrees":
            yield f"harmed: {name}, {dtype}: {judge.harms(stock, fixed)}"
        elif stock and (
            harms := known_differences.unexplained(name, dtype, judge.harms(stock, fixed))
        ):
            yield f"harmed: {name}, {dtype}: {harms}"
        elif stock and (lost := judge.lost_axes(stock, fixed)):
            yield f"harmed: {name}, {dtype}: {lost} dynamic axes came out fixed"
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
        for door, label in (("stock", "stock"), ("onnxruntime", "`export()`"))
    ]
    header = ["dtype", "Exporter", "Agree", "Give another answer", "Fail to export, load or run"]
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
        for reason in result["unspecified"].values() if job.door == "onnxruntime" else ():
            unspecified[reason].append(job.name)
    rows = [[reason, len(names), _names(names)] for reason, names in sorted(unspecified.items())]
    pages.write_section(
        "conformance.md", "unspecified", pages.table(["Evidence", "Cases", "Operators"], rows)
    )

    failing = collections.defaultdict(list)
    for name, dtype in pairs:
        if verdicts[Job(name, dtype, "onnxruntime")] == "fails":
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
    parser.add_argument("--provider", default="CPUExecutionProvider")
    parser.add_argument("--results", default=".audit", help="where results are kept, to resume")
    arguments = parser.parse_args()
    chosen = arguments.operators or (overridden() if arguments.overridden else None)
    if unknown := set(chosen or ()) - set(samples.operators()):
        parser.error(f"unknown operators: {', '.join(sorted(unknown))}")

    pairs = [(name, d) for name in chosen or samples.operators() for d in samples.dtypes_of(name)]
    pairs, target = [pair for pair in pairs if pair[1] in arguments.dtypes], arguments.target
    is_partial = chosen or target != "onnxruntime" or arguments.dtypes != samples.DTYPES
    runner = Runner(arguments.results, arguments.provider)
    results = runner.run([Job(*pair, target) for pair in pairs])
    # To rule out harm, stock is needed only where ours doesn't agree or may have fixed an axis.
    doubtful = [
        (name, dtype)
        for name, dtype in pairs
        if dtype == "dynamic" or judge.verdict(results[Job(name, dtype, target)]) != "agrees"
    ]
    results |= runner.run([Job(*pair, "stock") for pair in (doubtful if is_partial else pairs)])
    if not is_partial:
        write_page(pairs, results)

    found = list(problems(pairs, results, target))
    print(*found, f"{len(pairs) - len(found)} passed, {len(found)} failed", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
