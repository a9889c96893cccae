"""Each fix against the stock export, on about a million elements and on ten times that."""

import statistics
import sys

import torch

import onnxscript_nanfix as nanfix
from benchmarks import timing
from e2e import harness, pages

# x is normal and p is in (0, 1), both [n, 1000]; image is [n, 16, 64, 64].
HEADLINE = {
    "xlogy": "torch.xlogy(x, p)",
    "log1p": "p.log1p()",
    "expm1": "x.expm1()",
    "logsigmoid": "F.logsigmoid(x)",
    "logaddexp": "x.logaddexp(p)",
    "clamp": "x.clamp(min=0.1)",
    "sign": "x.sign()",
    "amax": "x.amax(1)",
    "argmax": "x.argmax(1)",
    "max_pool": "F.max_pool2d(image, 3, 2, 1)",
    "diagonal": "x.view(-1, 1000, 1000).diagonal(0, 1, 2)",
    "attention": "F.scaled_dot_product_attention(heads, heads, heads, keep)",
}
# The other fixes that change a float32 graph which the stock exporter can produce too.
OTHERS = {
    "epsilon": "x / (p + 1e-9)",
    "threshold": "F.threshold(x, 0.1, 0.3)",
    "log_base": "p.log2()",
    "logit": "p.logit(1e-6)",
    "erfc": "x.erfc()",
    "elu": "F.elu(x)",
    "atan2": "x.atan2(p)",
    "signbit": "x.signbit()",
    "isinf": "x.isinf()",
    "division": "x // p",
    "lerp": "x.lerp(p, 0.3)",
    "norm": "torch.linalg.vector_norm(x, inf, 1)",
    "variance": "x.var(1)",
    "scatter": "x.scatter_reduce(1, (p * 999).long(), p, 'amax')",
    "interpolate": "F.interpolate(x[None], scale_factor=1.5, mode='linear')",
    "sigmoid": "x.sigmoid()",
    "softmax": "x.softmax(1)",
    "sort": "x.sort(1)",
    "negative_zero": "torch.where(x > 0, x, p)",
    "long_sums": "x.sum(1)",
}


def inputs(call, scale):
    every = {
        "x": lambda: harness.noise(1000 * scale, 1000),
        "p": lambda: harness.noise(1000 * scale, 1000, seed=1).sigmoid(),
        "image": lambda: harness.noise(16 * scale, 16, 64, 64),
        "heads": lambda: harness.noise(2 * scale, 8, 256, 32),
        "keep": lambda: (torch.arange(256) < 200).expand(2 * scale, 1, 256, 256).contiguous(),
    }
    used = compile(call, "call", "eval").co_names
    return {name: make() for name, make in every.items() if name in used}


def measure(call, scale, variants, rounds):
    given = inputs(call, scale)
    model, args = (
        harness.Function(harness.expressions([call], " ".join(given))),
        tuple(given.values()),
    )
    runs = {"Stock": timing.runner(harness.export_program(model, args, "stock"), args)}
    for name in variants:
        program = harness.export_program(model, args, "table", timing.VARIANTS[name])
        runs[name] = timing.runner(program, args)
    return timing.interleaved(runs | {"Eager": lambda: model(*args)}, rounds)


def main(only):
    harness.speed_up_exports()
    assert {*HEADLINE, *OTHERS} <= {fix.name for fix in nanfix.fixes()}
    rows, medians, worst = [], {"1M": [], "10M": []}, (0, "")
    for name, call in (HEADLINE | OTHERS).items():
        if only and name not in only:
            continue
        small, large = measure(call, 1, timing.VARIANTS, 101), measure(call, 10, ["Default"], 15)
        rows.append(
            [
                name,
                *(timing.milliseconds(small, each) for each in ("Eager", "Stock")),
                *(timing.ratio(times, "Default") for times in (small, large)),
                *(timing.ratio(small, each) for each in ("Portable", "Exact")),
            ]
        )
        print(*rows[-1], sep="  ", flush=True)
        if name in HEADLINE and name != "diagonal":
            for size, times in (("1M", small), ("10M", large)):
                medians[size].append(timing.quartiles(times, "Default")[1])
        worst = max(worst, (timing.quartiles(small, "Default")[1], name))
    if not only:
        header = ["Fix", "Eager, ms", "Stock, ms", "Default", "Default, 10M", "Portable", "Exact"]
        mean, large_mean = map(statistics.geometric_mean, medians.values())
        summary = (
            f"Of the first twelve without `diagonal`, the geometric mean is {mean:.2f} "
            f"({large_mean:.2f} at 10M), the median {statistics.median(medians['1M']):.2f} and the "
            f"worst {max(medians['1M']):.2f}. The worst of all is `{worst[1]}`, at {worst[0]:.1f}."
        )
        text = f"{pages.table(header, rows)}\n\n{summary} Measured on {pages.hardware()}."
        pages.write_section("performance.md", "operators", text)


if __name__ == "__main__":
    main(sys.argv[1:])
