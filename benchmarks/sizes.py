"""Dynamic axes: the time of an export against the stock one, and what a check of sizes costs."""

import functools
import gc
import logging
import statistics
import warnings

import torch

from benchmarks import timing
from e2e import harness, pages, pretrained
from onnxscript_nanfix.passes.size_checks import size_checks

AXES = ({0: "batch", 1: "length"},) * 2
ROUNDS, CHECK_ROUNDS, EXPORT_ROUNDS = 42, 301, 3


class Checked(pretrained.Hidden):
    def forward(self, ids, mask):
        hidden = super().forward(ids, mask)
        return hidden[:, 0] if ids.shape[1] > 256 else hidden


def exporting(name):
    model, args, programs = pretrained.Hidden(name), pretrained.text_example(2, 128), {}

    def export(label):
        door = {"Stock": "stock", "Default": "export"}[label]
        programs[label] = harness.export_program(model, args, door, dynamic_shapes=AXES)

    calls = {label: functools.partial(export, label) for label in ("Stock", "Default")}
    seconds = timing.interleaved(calls, EXPORT_ROUNDS, before=gc.collect)
    stock = f"{statistics.median(seconds['Stock']):.1f}"
    times = timing.over_loads(programs, args, ROUNDS)
    return [stock, timing.ratio(seconds, "Default"), timing.ratio(times, "Default")]


def cost_of_a_check():
    args, programs = pretrained.text_example(2, 128), {}
    # The ratios are over the entry "Stock", which here is our own export without a check.
    for label, kind in (("Stock", pretrained.Hidden), ("Checked", Checked)):
        model = kind(pretrained.MINILM)
        program = harness.export_program(model, args, "export", dynamic_shapes=AXES)
        assert bool(size_checks(program.model)) == (kind is Checked)
        programs[label] = program
    times = timing.over_loads(programs, args, CHECK_ROUNDS)
    return statistics.median(a / b for a, b in zip(times["Checked"], times["Stock"], strict=True))


def main():
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    models = {"MiniLM, 2x128": pretrained.MINILM, "distilgpt2, 2x128": pretrained.GPT2}
    rows = [[label, *exporting(name)] for label, name in models.items()]
    table = pages.table(["Model", "Stock export, s", "`export()`", "Run time"], rows)
    check = f"With a check of sizes, MiniLM takes {cost_of_a_check():.3f} of its time without one."
    print(text := f"{table}\n\n{check}")
    pages.write_section("performance.md", "sizes", text)


if __name__ == "__main__":
    main()
