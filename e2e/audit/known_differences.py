"""The one list of known differences: known_differences.toml."""

import functools
import re
import tomllib
from pathlib import Path

REASONS = {
    "unspecified": "Eager is unspecified, or disagrees with itself",
    "rounding": "Rounding, within the float64 result's bounds",
    "no kernel": "The runtime has no kernel",
    "not fixed": "Not fixed yet",
}


@functools.cache
def entries():
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["difference"]


def entry_for(name, dtype):
    return next(
        (e for e in entries() if name in e["operators"] and dtype in e.get("dtypes", [dtype])), None
    )


def unexplained(name, dtype, cases):
    """Those of an operator's differing cases that the list doesn't cover."""
    entry = entry_for(name, dtype)
    return {
        case: problem
        for case, problem in cases.items()
        if entry is None or not re.search(entry["cases"], case)
    }
