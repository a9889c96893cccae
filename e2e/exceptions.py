"""The tests that a fault of one provider or version makes fail: exceptions.toml."""

import tomllib
from pathlib import Path

import onnxruntime
import pytest
import torch

from e2e import pages
from onnxscript_nanfix.runtimes.onnxruntime import WEBGPU

ENTRIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["exception"]


def _minor(module):
    return f"{module.__name__} {'.'.join(module.__version__.split('.')[:2])}"


def marks(provider, is_imitated):
    """By test, for this provider and the installed versions."""
    present = {_minor(torch), _minor(onnxruntime)}
    present |= {"webgpu"} if provider == WEBGPU else set()
    present |= {"imitation"} if is_imitated else set()
    return {
        test: pytest.mark.xfail(reason=entry["reason"], strict=True, run=entry.get("run", True))
        for entry in ENTRIES
        if entry["with"] in present
        for test in entry["tests"]
    }


def table(where):
    rows = [[each["reason"], len(each["tests"])] for each in ENTRIES if each["with"] == where]
    return pages.table(["Fault", "Tests"], rows)


PAGES = {
    "imitation": "contributing.md",
    "webgpu": "runtimes.md",
    "onnxruntime 1.20": "versions.md",
    "torch 2.11": "versions.md",
}

if __name__ == "__main__":
    for where, page in PAGES.items():
        pages.write_section(page, where, table(where))
