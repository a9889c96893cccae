"""A Llama's step after 2,048 tokens on the CPU, with and without the Attention node."""

import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch

from benchmarks import gpu_models, timing
from e2e import harness, pages

ROUNDS = 41
EXPORTS = {
    "Stock": ("stock", None),
    "Stock, opset 23": ("stock", 23),
    "Default": ("export", None),
    "Default, opset 23": ("export", 23),
}


def runner(subject, door, opset, args):
    example, options = subject.inputs(torch.float32, *subject.example), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    program = harness.export_program(
        subject.model, example, door, dynamic_shapes=subject.axes, opset_version=opset
    )
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "model.onnx"), external_data=True)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = harness.feeds(session, args)
    return lambda: session.run(None, feeds)


@torch.no_grad()
def main():
    harness.speed_up_exports()
    warnings.simplefilter("ignore")
    subject = gpu_models.llama()
    args = subject.inputs(torch.float32, 1, 1, 2048)
    runs = {name: runner(subject, *how, args) for name, how in EXPORTS.items()}
    times = timing.interleaved(runs, ROUNDS)
    others = list(EXPORTS)[1:]
    row = [timing.milliseconds(times, "Stock"), *(timing.ratio(times, name) for name in others)]
    table = pages.table(["Stock, ms", *others], [row])
    pages.write_section("performance.md", "decoding", f"{table}\n\nMeasured on {pages.hardware()}.")


if __name__ == "__main__":
    main()
