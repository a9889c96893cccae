"""Write the target "cuda": the H100's measurement, and what later witnesses find without it."""

import dataclasses

from e2e.cuda import imitation
from onnxscript_nanfix import targets
from onnxscript_nanfix.measuring.measurement import run_measurement
from onnxscript_nanfix.runtimes.registry import Function
from onnxscript_nanfix.targets.target import union

# The recording narrows these two down, and witnesses now tell the narrower symptom apart.
_NARROWED = {("Gelu", "finite"): "pairs", ("TopK", "ties"): "long_ties"}


def on_the_h100():
    measured = targets.get_target(imitation.H100 / "measured.json")
    faults = {}
    for (op_type, dtype), fault in measured.faults.items():
        symptoms = frozenset(_NARROWED.get((op_type, each), each) for each in fault.symptoms)
        faults[op_type, dtype] = dataclasses.replace(fault, symptoms=symptoms)
    return dataclasses.replace(measured, faults=faults)


def on_the_imitation():
    return run_measurement(Function(imitation.run))


def main():
    measured = on_the_h100()
    faults = union("cuda", [measured, on_the_imitation()]).faults
    processor = "NVIDIA H100; its imitation"
    target = dataclasses.replace(measured, name="cuda", processor=processor, faults=faults)
    target.save(targets.FOLDER / "cuda.json")


if __name__ == "__main__":
    main()
