"""float16 on a GPU, over the stock export: timed if there is a GPU, and otherwise estimated.

Given names such as `bert` or `zoo/t5`, it prints only their rows, and where the time goes.
"""

import collections
import functools
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import onnx_ir as ir
import onnxruntime
import torch
from torch.utils import _pytree as pytree

import onnxscript_nanfix as nanfix
from benchmarks import estimating, gpu_models, timing
from e2e import contract, harness, pages
from onnxscript_nanfix.runtimes.onnxruntime import CUDA, open_session

HALF, ROUNDS = torch.float16, 50
VARIANTS = {
    "Default": {},
    "`assume_finite`": {"assume_finite": True},
    '`target="cuda"`': {"target": "cuda"},
}
CONVERTED = "`to_float16`"
# By row, the goal of each variant and then of the conversion.
GOALS = {
    "BERT, 16x512": (1.05, None, 0.70, 1.05),
    "BERT, 1x128": (1.05, None, 0.75, 1.05),
    "ViT, 32 images": (1.1, None, 0.75, None),
    "Whisper's encoder, 8 clips": (1.1, None, 0.70, None),
    "Llama, a prompt of 2,048": (2.11, 1.05, 0.60, None),
    "Llama, a step after 2,048": (1.34, 1.05, 0.70, None),
    "Llama, 16 such steps": (2.23, 1.05, 0.55, None),
    "ResNet-50, 32 images": (1.05, None, 1.02, None),
    "A detector, 8 images": (1.21, None, 1.05, None),
}


def has_gpu():
    return CUDA in onnxruntime.get_available_providers()


def _timed(model, args):
    """With the inputs and the outputs on the device."""
    with tempfile.TemporaryDirectory() as folder:
        ir.save(model, path := Path(folder, "model.onnx"), external_data="model.data")
        session = open_session(path, onnxruntime.SessionOptions(), CUDA, is_16_bit=True)
    binding = session.io_binding()
    feeds = harness.feeds(session, args)
    values = {n: onnxruntime.OrtValue.ortvalue_from_numpy(x, "cuda") for n, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")

    def run():
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    seconds = timing.interleaved({"all": run}, ROUNDS)["all"]
    return collections.Counter(all=statistics.median(seconds) * 1000)


def _estimated(model, args):
    pairs = zip(model.graph.inputs, pytree.tree_leaves(args), strict=True)
    try:
        return estimating.milliseconds(model, {value.name: x.shape for value, x in pairs})
    except estimating.UnknownShape:
        return collections.Counter()


def _exported(subject, dtype, door, fixes=None):
    model, example = subject.model.to(dtype).eval(), subject.inputs(dtype, *subject.example)
    return harness.export_program(model, example, door, fixes, dynamic_shapes=subject.axes).model


def _converted(subject):
    model = _exported(subject, torch.float32, "stock")
    names = [value.name for value in model.graph.inputs]
    example = contract.arrays(subject.inputs(torch.float32, *subject.example))
    return nanfix.to_float16(model, [dict(zip(names, example, strict=True))], io_types="float16")


@torch.no_grad()
def measure(subject, variants):
    """By row and by variant, the milliseconds of each operator. Stock may give no model."""
    makers = {"Stock": functools.partial(_exported, subject, HALF, "stock")}
    for name in variants:
        export = functools.partial(_exported, subject, HALF, "export", VARIANTS.get(name))
        makers[name] = functools.partial(_converted, subject) if name == CONVERTED else export
    found = collections.defaultdict(dict)
    for name, make in makers.items():
        try:
            model = make()
        except torch.onnx.OnnxExporterError:
            if name != "Stock":
                raise
            continue
        for row, sizes in subject.rows.items():
            found[row][name] = (_timed if has_gpu() else _estimated)(
                model, subject.inputs(HALF, *sizes)
            )
    return found


def _cell(times, name, goal):
    if name not in times:
        return ""
    if not times[name]:
        return "not estimated"
    if not times.get("Stock"):
        return f"{times[name].total():.2f} ms"
    ratio = times[name].total() / times["Stock"].total()
    if goal is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f} ({'goal' if round(ratio, 2) <= goal else 'misses'} {goal:.2f})"


def rows_of(subject, columns, *, explains):
    is_converted = "BERT, 16x512" in subject.rows
    variants = [name for name in columns if name != CONVERTED or is_converted]
    for row, times in measure(subject, variants).items():
        goals = dict(zip([*VARIANTS, CONVERTED], GOALS.get(row, [None] * 4), strict=True))
        stock = f"{times['Stock'].total():.2f}" if times.get("Stock") else "fails"
        cells = [row, stock, *(_cell(times, name, goals[name]) for name in columns)]
        print(*cells, sep="  ", flush=True)
        for name, parts in times.items() if explains else ():
            print(f"  {name}:", *(f"{op} {ms:.3f}" for op, ms in parts.most_common(12)), sep="  ")
        yield cells


def main(only):
    harness.speed_up_exports()
    warnings.simplefilter("ignore")
    how = "Timed on a GPU." if has_gpu() else "**These are estimates. No GPU has run these files.**"
    tables = {
        "gpu": (gpu_models.SUBJECTS, [*VARIANTS, CONVERTED]),
        "gpu zoo": (gpu_models.ZOO, [name for name in VARIANTS if "finite" not in name]),
    }
    for section, (subjects, columns) in tables.items():
        prefix = "zoo/" if subjects is gpu_models.ZOO else ""
        chosen = [make for name, make in subjects.items() if not only or prefix + name in only]
        rows = [row for make in chosen for row in rows_of(make(), columns, explains=bool(only))]
        if not only:
            table = pages.table(["Model", "Stock, ms", *columns], rows)
            pages.write_section("performance.md", section, f"{how}\n\n{table}")


if __name__ == "__main__":
    main(sys.argv[1:])
