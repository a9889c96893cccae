"""ONNX's own node tests, through each command."""

import functools
import warnings

import numpy as np
import onnx
import pytest

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SHARDS = 8
# What `to_float16` may refuse, since such inputs can't calibrate or verify.
REFUSALS = "holds a NaN", "Nothing can be verified"


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases() if case.model and case.data_sets]


def as_fed(given):
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    return given if given is None or isinstance(given, list) else np.asarray(given)


def run_commands(model, feeds):
    nanfix.diagnose(model, [feeds])
    if all(each.version >= 7 for each in model.opset_import if not each.domain):
        OnnxRuntime()(nanfix.repair(model), feeds)
    try:
        converted = nanfix.to_float16(model, [feeds])
    except ValueError as error:
        if any(each in str(error) for each in REFUSALS):
            return
        raise
    OnnxRuntime()(converted, feeds)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_none_crashes_a_command_or_comes_back_unloadable(shard):
    tried, failures = 0, []
    for case in cases()[shard::SHARDS]:
        names = [value.name for value in case.model.graph.input]
        feeds = dict(zip(names, map(as_fed, case.data_sets[0][0]), strict=False))
        try:
            OnnxRuntime()(case.model, feeds)
        except Exception:
            continue
        tried += 1
        try:
            run_commands(case.model, feeds)
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {str(error)[:200]}")
    print(f"{tried} cases run on ONNX Runtime")
    assert tried > 100 and not failures, "\n".join(failures)
