"""The repair command on a model of over 2 GB, and its growth with the number of nodes."""

import tempfile
import time
from pathlib import Path

import onnx
from onnx import helper

from benchmarks import timing
from e2e import pages

REPAIR = """
import sys
from onnxscript_nanfix.cli import main
assert main(["repair", sys.argv[1], "-o", sys.argv[2], "--target", "portable", *sys.argv[3:]]) == 0
"""
WIDTH = 8192


def chain(path, pairs, weights):
    """Alternating nodes, of which every second is replaced, with external square weights."""
    size, nodes, tensors = WIDTH * WIDTH * 4, [], []
    with path.with_suffix(".bin").open("wb") as data:
        for number in range(weights):
            tensor = onnx.TensorProto(name=f"w{number}", data_type=1, dims=[WIDTH, WIDTH])
            tensor.data_location = onnx.TensorProto.EXTERNAL
            span = {
                "location": path.with_suffix(".bin").name,
                "offset": data.tell(),
                "length": size,
            }
            for key, value in span.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(bytes([number]) * size)
            tensors.append(tensor)
    for number in range(pairs):
        first = ("MatMul", [f"x{number}", f"w{number}"]) if weights else ("Neg", [f"x{number}"])
        nodes.append(helper.make_node(*first, [f"y{number}"]))
        nodes.append(helper.make_node("Relu", [f"y{number}"], [f"x{number + 1}"]))
    ends = ([helper.make_tensor_value_info(f"x{n}", 1, [1, WIDTH])] for n in (0, pairs))
    graph = helper.make_graph(nodes, "chain", *ends, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    path.write_bytes(model.SerializeToString())


def measure(pairs, *flags, weights=0):
    with tempfile.TemporaryDirectory() as folder:
        chain(Path(folder, "in.onnx"), pairs, weights)
        before = time.perf_counter()
        peak, output = timing.peak_megabytes(
            REPAIR, Path(folder, "in.onnx"), Path(folder, "out.onnx"), *flags
        )
        assert output[0] == ("No node needs replacing." if flags else f"Replaced {pairs} Relu.")
        return f"{time.perf_counter() - before:.1f}", f"{peak:.0f}"


def main():
    rows = [["2.4 GB of external weights", *measure(9, weights=9)]]
    rows += [
        [
            "The same with `--assume-finite`, which reads them",
            *measure(9, "--assume-finite", weights=9),
        ]
    ]
    rows += [[f"{count:,} nodes", *measure(count // 2)] for count in (10_000, 30_000, 100_000)]
    pages.write_section(
        "performance.md", "repairing", pages.table(["Model", "Seconds", "Peak MB"], rows)
    )


if __name__ == "__main__":
    main()
