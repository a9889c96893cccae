"""Measure every elementwise fix against mpmath, and write the docs' table and plot."""

import concurrent.futures
import sys
import warnings

import matplotlib.pyplot as plt
import numpy as np
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from e2e import harness, pages
from e2e.accuracy.functions import FUNCTIONS
from e2e.accuracy.measure import SAMPLES, errors
from e2e.accuracy.others import OTHERS, dtypes_of, worst_error

DTYPES = ("float16", "float32", "float64")
PLOTTED = ("log1p", "expm1", "logsigmoid", "erfc")


def measure(name):
    """For each dtype, the arguments and the errors of the stock and the fixed export."""
    warnings.simplefilter("ignore")
    harness.speed_up_exports()
    function, found = FUNCTIONS[name], {}
    for dtype in function.dtypes:
        options = {"provider": "CPUExecutionProvider", "quick": False}
        points, fixed = errors(name, dtype, fixes={"exact": function.declaration.exact}, **options)
        try:
            stock = errors(name, dtype, door="stock", **options)[1]
        except (torch.onnx.OnnxExporterError, runtime.NotImplemented):
            stock = None
        found[dtype] = points[0], stock, fixed
    return found


def worst(error):
    if error is None:
        return "none"
    return f"{error.max():.1f}" if error.max() < 1000 else f"{error.max():.0e}"


def plot(results):
    figure, axes = plt.subplots(1, len(PLOTTED), figsize=(11, 3), sharey=True, layout="constrained")
    for name, panel in zip(PLOTTED, axes, strict=True):
        x, stock, fixed = results[name]["float32"]
        shown = (np.abs(x) > 1e-9) & (np.abs(x) < 100) & (np.arange(len(x)) < SAMPLES)
        for error, label in ((stock, "stock"), (fixed, "fixed")):
            panel.plot(x[shown], np.clip(error[shown], 0.1, 1e8), ".", markersize=2, label=label)
        panel.set(title=name, xlabel="x", yscale="log")
        panel.set_xscale("symlog", linthresh=1e-9)
        panel.set_xticks([-100, -1e-4, 0, 1e-4, 100])
    axes[0].set_ylabel("float32 error in ULP")
    axes[0].legend(markerscale=5)
    figure.savefig(pages.DOCS / "accuracy.png", dpi=80)


def main():
    with concurrent.futures.ProcessPoolExecutor() as pool:
        results = dict(zip(FUNCTIONS, pool.map(measure, FUNCTIONS), strict=True))
    rows, over = [], []
    for name, found in results.items():
        function = FUNCTIONS[name]
        cells = [" → ".join(map(worst, found[d][1:])) if d in found else "" for d in DTYPES]
        rows.append(
            [name + " †" * bool(function.absolute), function.declaration.budget_ulp, *cells]
        )
        over += [(name, d) for d, (*_, fixed) in found.items() if fixed.max() > function.budget(d)]
    pages.write_section("accuracy.md", "errors", pages.table(["Function", "Budget", *DTYPES], rows))
    plot(results)
    rows = []
    for name, fix in OTHERS.items():
        found = [worst_error(name, dtype, "CPUExecutionProvider") for dtype in dtypes_of(name)]
        rows.append([name, fix.budget_ulp, *(f"{each:.1f}" for each in found), ""][:4])
        over += [name] * bool(max(found) > fix.budget_ulp)
    pages.write_section("accuracy.md", "others", pages.table(["Fix", "Budget", *DTYPES[1:]], rows))
    return f"Over budget: {over}" if over else 0


if __name__ == "__main__":
    sys.exit(main())
