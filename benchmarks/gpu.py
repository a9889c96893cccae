"""float16 on a GPU, over the stock export: timed if there is a GPU, and otherwise estimated.

Only times are written into the docs. Given names such as `bert` or `zoo/t5`, it prints only
their rows, and where the time goes.
"""

import collections
import contextlib
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import onnx_ir as ir
import onnxruntime
import torch
import transformers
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


def _runner(model, args):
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

    def run(_alive=values):
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return run


def timed(models, args):
    runs = {name: _runner(model, args) for name, model in models.items()}
    return {
        name: collections.Counter(all=statistics.median(seconds) * 1000)
        for name, seconds in timing.interleaved(runs, ROUNDS).items()
    }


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
def made(subject, variant):
    """The model, or None if it can't be exported."""
    if variant == CONVERTED:
        return _converted(subject)
    door = "stock" if variant == "Stock" else "export"
    with contextlib.suppress(torch.onnx.OnnxExporterError):
        return _exported(subject, HALF, door, VARIANTS.get(variant))
    return None


def variants_of(subject, columns):
    is_converted = "BERT, 16x512" in subject.rows
    return ["Stock", *(name for name in columns if name != CONVERTED or is_converted)]


def measure(subject, variants):
    """By row and by variant, the milliseconds of each operator, or None without a model."""
    models = {name: model for name in variants if (model := made(subject, name)) is not None}
    for row, sizes in subject.rows.items():
        args = subject.inputs(HALF, *sizes)
        if has_gpu():
            times = timed(models, args)
        else:
            times = {name: _estimated(model, args) for name, model in models.items()}
        yield row, dict.fromkeys(variants) | times


def _cell(times, name, goal):
    if name not in times:
        return ""
    if times[name] is None:
        return "fails"
    if not times[name]:
        return "not estimated"
    if not times.get("Stock"):
        return f"{times[name].total():.2f} ms"
    ratio = times[name].total() / times["Stock"].total()
    if goal is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f} ({'goal' if round(ratio, 2) <= goal else 'misses'} {goal:.2f})"


def cells_of(row, times, columns):
    goals = dict(zip([*VARIANTS, CONVERTED], GOALS.get(row, [None] * 4), strict=True))
    stock = f"{times['Stock'].total():.2f}" if times["Stock"] else "fails"
    return [row, stock, *(_cell(times, name, goals[name]) for name in columns)]


def rows_of(subject, columns, *, explains):
    for row, times in measure(subject, variants_of(subject, columns)):
        cells = cells_of(row, times, columns)
        print(*cells, sep="  ", flush=True)
        for name, parts in times.items() if explains else ():
            costliest = parts.most_common(12) if parts else ()
            print(f"  {name}:", *(f"{op} {ms:.3f}" for op, ms in costliest), sep="  ")
        yield cells


TABLES = {
    "gpu": (gpu_models.SUBJECTS, [*VARIANTS, CONVERTED]),
    "gpu zoo": (gpu_models.ZOO, [name for name in VARIANTS if "finite" not in name]),
}


def write(section, rows, device):
    table = pages.table(["Model", "Stock, ms", *TABLES[section][1]], rows)
    pages.write_section("performance.md", section, f"{table}\n\nTimed on {device}.")


def device():
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    name = subprocess.check_output(query, text=True).strip()
    versions = (
        f"{each.__name__} {each.__version__}" for each in (onnxruntime, torch, transformers)
    )
    return f"{name}, with {', '.join(versions)}"


def main(only):
    harness.speed_up_exports()
    warnings.simplefilter("ignore")
    for section, (subjects, columns) in TABLES.items():
        prefix = "zoo/" if subjects is gpu_models.ZOO else ""
        chosen = [make for name, make in subjects.items() if not only or prefix + name in only]
        rows = [row for make in chosen for row in rows_of(make(), columns, explains=bool(only))]
        # An estimate never replaces a time.
        if has_gpu() and not only:
            write(section, rows, device())


if __name__ == "__main__":
    main(sys.argv[1:])
