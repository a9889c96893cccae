"""check() names the operator, the line and a fix for each known failure of the stock export."""

import importlib.util

import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import known_failures

# The known failures that export at all, by the start of their expression.
GUILTY = {
    "torch.xlogy": "xlogy",
    "F.threshold": "threshold",
    "x.sign()": "sign",
    "x.clamp": "clamp",
    "x.amax(1)": "amax",
    "x.amin": "amin",
    "(x + 1e-9)": "add",
    "x / (x.norm()": "add",
    "(x * (1 - 1e-6))": "mul",
    "x * 0.1": "mul",
    "F.scaled_dot": "scaled_dot_product_attention",
    "x.argmax": "argmax",
    "x.max(1)": "max",
    "x.log1p": "log1p",
    "x.expm1": "expm1",
    "F.logsigmoid": "log_sigmoid",
    "F.binary_cross": "log_sigmoid",
    "x.logaddexp": "logaddexp",
    "x.logcumsumexp": "logcumsumexp",
    "torch.special.erfcx": "special_erfcx",
    "F.max_pool1d": "max_pool1d",
    "x.scatter_reduce": "scatter_reduce",
    "x.diagonal": "diagonal",
    "torch.baddbmm": "baddbmm",
    "x.atan2": "atan2",
    "torch.floor_divide": "floor_divide",
    "x.remainder": "remainder",
    "x.signbit": "signbit",
    "x.isinf": "isinf",
    "F.avg_pool2d": "avg_pool2d",
    "x.sum(0)": "sum",
    "x.sigmoid": "sigmoid",
    "1 / torch.where": "where",
    "x.expand": "sum",
}
CASES = [
    pytest.param(source, inputs, op, id=source)
    for source, *inputs in (
        *known_failures.THROUGH_THE_TABLE,
        *known_failures.THROUGH_EXPORT,
        *known_failures.WITH_EXACT,
        ("x.expand(4_000_000).sum()", torch.tensor([0.3])),
    )
    for start, op in GUILTY.items()
    if source.startswith(start)
]
MODEL = """\
import torch
import torch.nn.functional as F
from math import nan
from torch.utils._pytree import tree_map


def sound(value):
    return value / -2 * -2 if value.is_floating_point() else value


class Model(torch.nn.Module):
    def forward(self, {names}):
        {names}, = map(sound, [{names}])
        result = {source}
        return tree_map({after}, result)
"""
GUILTY_LINE = 14


@pytest.mark.slow
@pytest.mark.parametrize(("source", "inputs", "op"), CASES)
def test_names_the_operator_and_the_line(tmp_path, provider, source, inputs, op):
    path = tmp_path / "buried.py"
    # The float16 sum goes wrong only as the model's last operator.
    after = "lambda value: value" if source == "x.sum(0)" else "sound"
    path.write_text(MODEL.format(names=", ".join("xyz"[: len(inputs)]), source=source, after=after))
    spec = importlib.util.spec_from_file_location("buried", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    model, args = module.Model().eval(), tuple(inputs)
    stock = torch.onnx.export(model, args, verbose=False)
    report = nanfix.check(model, args, onnx_model=stock, runtime=provider)
    assert not report.ok, str(report)
    first = report.findings[0]
    assert (str(first.op).split(".")[1:2], first.source) == ([op], f"{path}:{GUILTY_LINE}"), str(
        report
    )
    assert first.fix, str(report)
