"""The nodes that diagnose() excludes from quantization, beside those of qdq_loss_debug."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime.quantization import QuantFormat, qdq_loss_debug

import onnxscript_nanfix as nanfix
from e2e import harness, pages, pretrained
from tests.diagnosing import quantizing


def photographs(count):
    """Crops of the portrait that comes with matplotlib."""
    from matplotlib import cbook, image

    pixels = image.imread(cbook.get_sample_data("grace_hopper.jpg")) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    corners = np.random.default_rng(0).integers(0, 64, (count, 2))
    crops = (pixels[y : y + 448 : 2, x : x + 448 : 2] for y, x in corners)
    return [np.array([each.transpose(2, 0, 1)], np.float32) for each in crops]


@torch.no_grad()
def resnet(path):
    if not path.exists():
        harness.export_program(*pretrained.resnet(), "stock").save(path, external_data=False)
    model = onnx.load(path)
    return model, [{model.graph.input[0].name: each} for each in photographs(4)]


def error(model, original, inputs, columns):
    """Of the worst input, relative to the length of its output."""
    actual, expected = (np.array(nanfix.run(m, inputs))[..., columns] for m in (model, original))
    pairs = zip(actual, expected, strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def ranked_by_noise(folder, model, inputs):
    """The nodes whose results have the lowest ratio of signal to quantization noise, first."""
    augmented = folder / "augmented.onnx"
    qdq_loss_debug.modify_model_output_intermediate_tensors(folder / "int8.onnx", augmented)
    found = qdq_loss_debug.collect_activations(str(augmented), quantizing.Reader(inputs))
    errors = qdq_loss_debug.compute_activation_error(
        {
            name: {"float": None, **each}
            for name, each in qdq_loss_debug.create_activation_matching(found).items()
        }
    )
    producers = {name: node.name for node in model.graph.node for name in node.output}
    names = sorted(errors.keys() & producers.keys(), key=lambda name: errors[name]["qdq_err"])
    return [producers[name] for name in names]


def row(folder, model, inputs, columns=slice(None), **options):
    def quantized(excluded):
        form = QuantFormat.QDQ
        return quantizing.quantized(
            folder, model, inputs, form, nodes_to_exclude=excluded, **options
        )

    int8 = quantized([])
    theirs, start = ranked_by_noise(folder, model, inputs), time.perf_counter()
    report = nanfix.diagnose(int8, inputs, reference=model)
    seconds, ours = time.perf_counter() - start, quantizing.excluded(report)
    again = quantized(ours)
    assert nanfix.diagnose(again, inputs, reference=model).ok
    files = (int8, again, quantized(theirs[: len(ours)]))
    errors = (f"{error(each, model, inputs, columns):.1%}" for each in files)
    return [f"{len(ours)} of {len(model.graph.node)}", *errors, f"{seconds:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=Path, help="a folder that keeps the float32 export")
    exports = parser.parse_args().exports
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = [
            ["A detection head's scores", *row(folder, *quantizing.head(), slice(4, None))],
            ["ResNet-50", *row(folder, *resnet((exports or folder) / "ResNet-50.onnx"))],
        ]
    header = ["Model", "Listed nodes", "Error in int8", "Without them"]
    header += ["Without as many of `qdq_loss_debug`'s", "Seconds"]
    table = pages.table(header, rows)
    pages.write_section("diagnosing.md", "int8", f"{table}\n\nMeasured on {pages.hardware()}.")


if __name__ == "__main__":
    main()
