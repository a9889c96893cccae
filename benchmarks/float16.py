"""to_float16() beside other converters, judged under "strict" on inputs that none of them saw."""

import argparse
import importlib.util
import logging
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper

import onnxscript_nanfix as nanfix
from benchmarks import timing
from e2e import harness, pages, pretrained
from onnxscript_nanfix.comparing import sides, surveying
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.float16 import planning
from onnxscript_nanfix.graphs.typing import flattened
from onnxscript_nanfix.runtimes.strict import Strict

# The first three calibrate, and the others judge.
TEXTS = [
    ["The cat sat on the mat.", "Translate to German: how old are you, and where do you live?"],
    ["def add(a, b):\n    return a + b", "Prices rose by 3.5% in 2021, the most since 1990."],
    ["Water boils at lower temperatures on high mountains.", "Thank you!"],
    ["A storm closed the harbour for three days, and the ferries stayed in port.", "Why?"],
    ["Summarize: the committee met twice, and agreed on nothing at all. " * 4, "x = [1, 2, 3]"],
]
CALIBRATING = 3
PRELUDE = """
import sys, glob, time, numpy, onnx
source, result = sys.argv[1:3]
files = sorted(glob.glob(source + ".seen*.npz"))
start = time.perf_counter()
"""
# By name: the module that it needs, and code that converts `source` into `result`.
CONVERTERS = {
    "`float16`": (
        "onnxscript_nanfix",
        "from onnxscript_nanfix.cli import main\n"
        "assert not main(['float16', source, '-o', result, *(f'--inputs={f}' for f in files)])",
    ),
    "ONNX Runtime": (
        "onnxruntime",
        "from onnxruntime.transformers.float16 import convert_float_to_float16 as convert\n"
        "onnx.save(convert(onnx.load(source), keep_io_types=True), result)",
    ),
    "onnxconverter-common": (
        "onnxconverter_common",
        "from onnxconverter_common import auto_convert_mixed_precision as convert\n"
        "feeds = dict(numpy.load(files[0]))\n"
        "model = convert(onnx.load(source), feeds, rtol=0.01, atol=0.01, keep_io_types=True)\n"
        "onnx.save(model, result)",
    ),
    "ModelOpt AutoCast": (
        "modelopt",
        "from modelopt.onnx.autocast import convert_to_mixed_precision as convert\n"
        "onnx.save(convert(source, calibration_data=files[0], keep_io_types=True), result)",
    ),
}
SECONDS = 120


def text_model(name, kind="AutoModel", **options):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options)
    model.config.use_cache = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = [tokenizer(each, padding=True, return_tensors="pt") for each in TEXTS]
    wrapped = harness.Function(lambda ids, mask: model(ids, attention_mask=mask)[0])
    wrapped.model = model.eval()
    shapes = (({0: "batch", 1: "length"},) * 2,)
    return wrapped, [(each.input_ids, each.attention_mask) for each in batches], shapes


def image_model():
    model, (x,) = pretrained.resnet()
    return model, [(harness.noise(*x.shape, seed=seed),) for seed in range(len(TEXTS))], None


def audio_model():
    """On the log-mel features of a gliding buzz that swells and fades, in noise."""
    import transformers

    extract, found = transformers.WhisperFeatureExtractor(), []
    for seed in range(len(TEXTS)):
        t = np.arange(16000 * (4 + 3 * seed)) / 16000
        phase = 2 * np.pi * np.cumsum(110 + 20 * seed + 40 * np.sin(t * (2 + seed))) / 16000
        buzz = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(t * 9).clip(0)
        wave = 0.1 * buzz + 0.003 * np.random.default_rng(seed).standard_normal(len(t))
        found.append((extract(wave, sampling_rate=16000, return_tensors="pt").input_features,))
    return pretrained.whisper_encoder()[0], found, None


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    "flan-t5-small encoder": lambda: text_model("google/flan-t5-small", "T5EncoderModel"),
    "SmolLM2, 14 layers": lambda: text_model(SMOL, num_hidden_layers=14),
    "MiniLM": lambda: text_model(pretrained.MINILM),
    "Whisper-tiny encoder": audio_model,
    "ResNet-50": image_model,
}


@torch.no_grad()
def write_stock_export(make, path):
    model, inputs, shapes = make()
    program = harness.export_program(model, inputs[0], "stock", dynamic_shapes=shapes)
    names = [value.name for value in program.model.graph.inputs]
    for number, args in enumerate(inputs):
        kind = "seen" if number < CALIBRATING else "unseen"
        np.savez(
            f"{path}.{kind}{number}.npz",
            **dict(zip(names, map(torch.Tensor.numpy, args), strict=True)),
        )
    program.save(path, external_data=False)


def judged(source, result):
    feeds = [dict(np.load(each)) for each in sorted(source.parent.glob(f"{source.name}.unseen*"))]
    wide, narrow = (flattened(loading.load_model(each)) for each in (source, result))
    cosines = []
    for (a,), (b,) in zip(
        *(sides.outputs_of(m, feeds, Strict()) for m in (narrow, wide)), strict=True
    ):
        cosines += (
            torch.cosine_similarity(torch.tensor(a), torch.tensor(b), -1).nan_to_num().flatten()
        )
    seen, _ = surveying.summarize(narrow, feeds[:1], Strict())
    work = {node: planning.work(node, seen) for node in narrow.graph}
    share = sum(n for node, n in work.items() if n and node.outputs[0].dtype.bitwidth == 16) / sum(
        work.values()
    )
    sizes = [
        sum(v.const_value.nbytes for v in m.graph.initializers.values()) for m in (narrow, wide)
    ]
    casts = sum(node.op_type == "Cast" for node in narrow.graph)
    start = time.perf_counter()
    found = ", ".join(f"`{each.node}`" for each in nanfix.diagnose(result, feeds[:1]).findings)
    diagnosis = f"{found or 'nothing'}, {time.perf_counter() - start:.0f} s"
    return [f"{min(cosines):.5f}", f"{share:.0%}", casts, f"{sizes[0] / sizes[1]:.2f}", diagnosis]


def convert(converter, source, result):
    code = f"{PRELUDE}import signal; signal.alarm({SECONDS})\n{CONVERTERS[converter][1]}"
    peak, output = timing.peak_megabytes(
        f"{code}\nprint(time.perf_counter() - start)", source, result
    )
    if converter == "`float16`":
        print(*output[:-1], sep="\n")
    return [f"{float(output[-1]):.0f}", f"{peak:.0f}"]


def row(converter, source):
    if not importlib.util.find_spec(CONVERTERS[converter][0]):
        return ["not installed", *[""] * 6]
    result = source.with_suffix(".half.onnx")
    try:
        cost = convert(converter, source, result)
        return [*judged(source, result), *cost]
    except (subprocess.CalledProcessError, ValueError) as error:
        is_slow = getattr(error, "returncode", 0) == -14
        return [f"over {SECONDS} s" if is_slow else "no usable model", *[""] * 6]


def whole_language_model(folder):
    write_stock_export(lambda: text_model(SMOL, "AutoModelForCausalLM"), folder / "whole.onnx")
    cosine, share, *_, seconds, _ = row("`float16`", folder / "whole.onnx")
    return f"All of SmolLM2-135M converts in {seconds} s, to {cosine} and {share}."


def large(folder):
    """The peak memory of converting nine matrices of 8,192 by 8,192."""
    path, width, random = folder / "large.onnx", 8192, np.random.default_rng(0)
    tensors, nodes = [], []
    with path.with_suffix(".bin").open("wb") as data:
        for number in range(9):
            tensor = onnx.TensorProto(
                name=f"w{number}", data_type=1, dims=[width, width], data_location=1
            )
            for key, value in {"location": "large.bin", "offset": data.tell()}.items():
                tensor.external_data.add(key=key, value=str(value))
            ((random.random((width, width), "float32") - 0.5) * np.float32(0.04)).tofile(data)
            tensors.append(tensor)
            nodes.append(
                helper.make_node("MatMul", [f"x{number}", f"w{number}"], [f"x{number + 1}"])
            )
    ends = ([helper.make_tensor_value_info(f"x{n}", 1, [1, width])] for n in (0, 9))
    graph = helper.make_graph(nodes, "chain", *ends, tensors)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]), path
    )
    np.savez(f"{path}.seen.npz", x0=np.ones((1, width), "float32"))
    seconds, peak = convert("`float16`", path, folder / "half.onnx")
    return f"A model of 2.4 GB converts in {seconds} s, and the process peaks at {peak} MB."


def many_nodes(folder):
    path, random = folder / "deep.onnx", np.random.default_rng(0)
    step = "a{n} = MatMul(v{n}, w{n}) b{n} = Add(a{n}, v0) t{n} = Tanh(b{n}) v{m} = Add(t{n}, v0)"
    steps = " ".join(step.format(n=n, m=n + 1) for n in range(2500))
    graph = f"g(float[2,8] v0) => (float[2,8] v2500) {{ {steps} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {graph}')
    for n in range(2500):
        matrix = random.standard_normal((8, 8), "float32") / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(matrix, f"w{n}"))
    onnx.save(model, path)
    np.savez(f"{path}.seen.npz", v0=random.standard_normal((2, 8), "float32"))
    seconds, _ = convert("`float16`", path, folder / "half.onnx")
    return f"One of 10,000 nodes takes {seconds} s (goal 30)."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=Path, help="a folder that keeps the float32 exports")
    arguments, rows = parser.parse_args(), []
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            source = (arguments.exports or Path(scratch)) / f"{name.split()[0].strip(',')}.onnx"
            if not source.with_suffix(f".onnx.unseen{CALIBRATING}.npz").exists():
                write_stock_export(MODELS[name], source)
            for converter in CONVERTERS:
                rows.append([name, converter, *row(converter, source)])
                print(*rows[-1], sep="  ", flush=True)
        size = " ".join(each(Path(scratch)) for each in (whole_language_model, large, many_nodes))
    header = [
        "Model",
        "Converter",
        "Lowest cosine",
        "Matrix work",
        "Casts",
        "Weights",
        "`diagnose` finds",
        "Seconds",
        "Peak MB",
    ]
    pages.write_section(
        "float16.md",
        "converters",
        f"{pages.table(header, rows)}\n\n{size} Measured on {pages.hardware()}.",
    )


if __name__ == "__main__":
    main()
