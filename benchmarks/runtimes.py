"""Each shipped target on its own runtime, against the stock export on that runtime."""

import functools
import logging

import torch

from benchmarks import timing
from benchmarks.models import MODELS
from e2e import contract, harness, pages
from onnxscript_nanfix.runtimes.registry import get_runtime

# TVM without tuning and WebGPU on a software adapter run at no real speed.
RUNTIMES = ("openvino", "tract", "onnxruntime-web")
ROUNDS = 11


def measure(name, model, args, stock):
    fixes = {"Target": {"target": name}, "Finite": {"target": name, "assume_finite": True}}
    programs = {k: harness.export_program(model, args, "export", v) for k, v in fixes.items()}
    runs = {}
    for label, program in {"Stock": stock, **programs}.items():
        names = [each.name for each in program.model.graph.inputs]
        feeds = dict(zip(names, contract.arrays(args), strict=True))
        runs[label] = functools.partial(get_runtime(name).load(program.model_proto), feeds)
    times = timing.interleaved(runs, ROUNDS)
    return [timing.milliseconds(times, "Stock"), *(timing.ratio(times, each) for each in fixes)]


def main():
    harness.speed_up_exports()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.set_grad_enabled(False)
    rows = []
    for title in ("MiniLM, 2x128", "ResNet-50"):
        model, args = MODELS[title]()
        stock = harness.export_program(model, args, "stock")
        for name in RUNTIMES:
            rows.append([title, f"`{name}`", *measure(name, model, args, stock)])
            print(*rows[-1], sep="  ", flush=True)
    header = ["Model", "Runtime", "Stock, ms", "Its target", "With `assume_finite`"]
    text = f"{pages.table(header, rows)}\n\nMeasured on {pages.hardware()}."
    pages.write_section("performance.md", "runtimes", text)


if __name__ == "__main__":
    main()
