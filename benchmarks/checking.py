"""check() against torch's verifier on MiniLM, and its growth with depth."""

import logging
import time

import torch
import torch.onnx.verification

import onnxscript_nanfix as nanfix
from benchmarks import timing
from e2e import pages, pretrained


def seconds(function, *args, **options):
    before = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - before, result


def minilm():
    model, args = pretrained.Hidden(pretrained.MINILM), pretrained.text_example(2, 16)
    return model, args, torch.onnx.export(model, args, verbose=False)


def check_minilm():
    model, args, stock = minilm()
    elapsed, report = seconds(nanfix.check, model, args, onnx_model=stock)
    assert [finding.fix for finding in report.findings] == ["attention"], str(report)
    print(elapsed)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 64, bias=False)

    def forward(self, x):
        x = self.linear(x).tanh()
        return x / (x.norm(dim=-1, keepdim=True) + 1e-8)


def check_layers(count):
    model, x = torch.nn.Sequential(*(Layer() for _ in range(count))).eval(), torch.randn(4, 64)
    stock = torch.onnx.export(model, (x,), verbose=False)
    elapsed, report = seconds(nanfix.check, model, x, onnx_model=stock)
    assert [finding.fix for finding in report.findings] == ["epsilon"], str(report)
    return elapsed


def check_our_export(name):
    times = []
    for dtype in (torch.float32, torch.float16):
        model, args, shapes = pretrained.with_dynamic_shapes(name, dtype)
        elapsed, report = seconds(nanfix.check, model, args, dynamic_shapes=shapes)
        assert report.ok, str(report)
        times.append(elapsed)
    single, half = times
    return [
        f"`check()` of our export of {name.rpartition('/')[2]}, with dynamic axes",
        f"{single:.0f} s, and {half / single:.1f} times that in float16 (goal 3)",
    ]


def main():
    logging.disable(logging.WARNING)
    peak, output = timing.peak_megabytes("from benchmarks.checking import *\ncheck_minilm()")
    ours = float(output[-1])
    _, (ids, mask), stock = minilm()
    # It is handed the failing input, which check() has to find by itself.
    mask[-1] = 0
    verify = torch.onnx.verification.verify_onnx_program
    theirs, _ = seconds(verify, stock, (ids, mask), compare_intermediates=True)
    rows = [
        ["`check()` on stock MiniLM, 2x16", f"{ours:.1f} s; the process peaks at {peak:.0f} MB"],
        [
            "`verify_onnx_program(compare_intermediates=True)`",
            f"{theirs:.0f} s, {theirs / ours:.0f} times that",
        ],
        *(
            [f"`check()` on {count} layers", f"{check_layers(count):.1f} s"]
            for count in (10, 30, 100)
        ),
        *map(check_our_export, (pretrained.MINILM, pretrained.GPT2)),
    ]
    pages.write_section("performance.md", "checking", pages.table(["Run", "Time"], rows))


if __name__ == "__main__":
    main()
