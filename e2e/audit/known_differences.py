"""The one list of known differences: known_differences.toml."""

import collections
import functools
import tomllib
from pathlib import Path

REASONS = {
    "unspecified": "Eager is unspecified, or disagrees with itself",
    "rounding": "Rounding",
    "overflow": "Eager leaves float16's range between two operators",
    "not fixed": "Not fixed yet",
}


@functools.cache
def entries():
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["difference"]


def cases_of(entry):
    """The operator, the dtype and the label of each case."""
    for key, labels in entry["cases"].items():
        name, *dtypes = key.split()
        yield from ((name, dtype, f"sample {label}") for dtype in dtypes for label in labels)


@functools.cache
def waived():
    found = collections.defaultdict(set)
    for name, dtype, label in (case for entry in entries() for case in cases_of(entry)):
        found[name, dtype].add(label)
    return dict(found)


def unexplained(name, dtype, cases):
    """Those of an operator's differing cases that the list doesn't name."""
    return {case: cases[case] for case in cases.keys() - waived().get((name, dtype), set())}


def stale(name, dtype, result):
    """The cases that the list names, and that agree with eager."""
    varying = (
        case for each in entries() if "varies_by_processor" in each for case in cases_of(each)
    )
    excused = [label for *pair, label in varying if pair == [name, dtype]]
    listed = waived().get((name, dtype), set())
    return sorted(listed.difference(result["differs"], result["unspecified"], excused))
