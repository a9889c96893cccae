"""Measure the shipped targets anew. Name some, or measure all."""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from e2e.arm import emulator
from e2e.cuda import target as cuda
from onnxscript_nanfix import targets
from onnxscript_nanfix.measuring.measurement import run_measurement
from onnxscript_nanfix.targets import reported
from onnxscript_nanfix.targets.target import union


def measured(name, environment):
    """In a process of its own, since a runtime reads its settings once."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "target.json")
        command = [sys.executable, "-m", "onnxscript_nanfix", "measure", "--runtime", name]
        subprocess.run([*command, "-o", path], env=os.environ | environment, check=True)
        return targets.get_target(path)


def on_arm(processor):
    target = run_measurement(emulator.Emulated(processor=processor))
    return dataclasses.replace(target, processor=f"emulated Arm, {processor.upper()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=targets.SHIPPED)
    parser.add_argument(
        "--older",
        type=Path,
        required=True,
        help="a folder with a folder for each older ONNX Runtime that the default target covers",
    )
    arguments = parser.parse_args()
    variants = {
        "onnxruntime": [{"PYTHONPATH": str(each)} for each in sorted(arguments.older.iterdir())],
        # Its kernels for AVX2 have other faults than those for AVX-512.
        "openvino": [{"ONEDNN_MAX_CPU_ISA": "AVX2"}],
    }
    for name in arguments.names:
        if name == "cuda":
            cuda.main()
            continue
        parts = [measured(name, environment) for environment in (*variants.get(name, ()), {})]
        parts += [reported.WITH_AVX_512] * (name == "openvino")
        if name == targets.DEFAULT:
            parts += map(on_arm, emulator.PROCESSORS)
        union(name, parts).save(targets.FOLDER / f"{name}.json")


if __name__ == "__main__":
    main()
