"""Whole models: run time, peak memory and export time against the stock export."""

import functools
import gc
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import layers, timing
from e2e import contract, harness, pages, pretrained
from onnxscript_nanfix.passes.ranges import Ranges

PRETRAINED = {
    "MiniLM, 2x128": lambda: (
        pretrained.Hidden(pretrained.MINILM),
        pretrained.text_example(2, 128),
    ),
    "distilgpt2, 2x128": lambda: (
        pretrained.Hidden(pretrained.GPT2),
        pretrained.text_example(2, 128),
    ),
    "ResNet-50": pretrained.resnet,
    "Whisper-tiny encoder": pretrained.whisper_encoder,
}
LAYERS = {
    "LayerNorm by hand": lambda: layers.with_norms(layers.LayerNorm),
    "RMSNorm by hand": lambda: layers.with_norms(layers.RmsNorm),
    "RMSNorm by hand, with rsqrt": lambda: layers.with_norms(layers.RsqrtNorm),
    "A detector's blocks": layers.detector,
}
MODELS = PRETRAINED | LAYERS
VARIANTS = timing.VARIANTS | {"Portable, finite": {"target": "portable", "assume_finite": True}}
ROUNDS, EXPORT_ROUNDS = 42, 5
# A run of a few milliseconds doesn't average out a shared machine's noise, as a long one does.
LAYER_ROUNDS = 840
RUN_ONCE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
names = [each.name for each in session.get_inputs()]
session.run(None, dict(zip(names, numpy.load(sys.argv[2]).values())))
"""


def peak(program, args):
    with tempfile.TemporaryDirectory() as folder:
        model, inputs = Path(folder, "m.onnx"), Path(folder, "inputs.npz")
        program.save(model, external_data=True)
        np.savez(inputs, *contract.arrays(args))
        return timing.peak_megabytes(RUN_ONCE, model, inputs)[0]


def seconds_of_ranges(model):
    """For every value, which is the most that an export asks for in one of its two passes."""
    before, ranges = time.perf_counter(), Ranges(model.graph, assume_finite=True)
    for node in model.graph:
        ranges[node.outputs[0]]
    return time.perf_counter() - before


def measure(model, args, rounds):
    programs = {}

    def export(name):
        door = {"Stock": "stock", "Table": "table"}.get(name, "export")
        programs[name] = harness.export_program(model, args, door, VARIANTS.get(name))

    doors = ("Default", "Table")
    exports = timing.interleaved(
        {name: functools.partial(export, name) for name in ("Stock", *doors)},
        EXPORT_ROUNDS,
        # Or else one export would pay for collecting what the others left.
        before=gc.collect,
    )
    del programs["Table"]
    export("Portable"), export("Exact"), export("Portable, finite")
    eager = torch.no_grad()(lambda: model(*args))
    times = timing.over_loads(programs, args, rounds, {"Eager": eager})
    running = [
        *(timing.milliseconds(times, each) for each in ("Eager", "Stock")),
        *(timing.ratio(times, each) for each in VARIANTS),
        " → ".join(f"{peak(programs[each], args):.0f}" for each in ("Stock", "Default")),
    ]
    seconds = f"{statistics.median(exports['Stock']):.1f}"
    proving = f"{seconds_of_ranges(programs['Portable, finite'].model):.2f}"
    return running, [seconds, *(timing.ratio(exports, each) for each in doors), proving]


def main(only):
    # Not speed_up_exports(): the export time is to be the one that users see.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    running, exporting = [], []
    for name, make in MODELS.items():
        if not only or name.startswith(tuple(only)):
            rounds = LAYER_ROUNDS if name in LAYERS else ROUNDS
            for rows, cells in zip((running, exporting), measure(*make(), rounds), strict=True):
                rows.append([name, *cells])
                print(*rows[-1], sep="  ", flush=True)
    if not only:
        header = ["Model", "Eager, ms", "Stock, ms", *VARIANTS, "Peak MB"]
        pages.write_section("performance.md", "models", pages.table(header, running))
        header = ["Model", "Stock, s", "`export()`", "`translation_table()`", "Ranges, s"]
        pages.write_section("performance.md", "exporting", pages.table(header, exporting))


if __name__ == "__main__":
    main(sys.argv[1:])
