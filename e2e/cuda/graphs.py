"""Our default graph of each call and of each guarded node, beside the stock one."""

import functools
import warnings

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common

import onnxscript_nanfix as nanfix
from e2e.harness import Function, export_program, expressions
from e2e.old_torch import exportable
from e2e.ops.calls import CALLS, WITHOUT_CASES
from e2e.ops.test_overloads import SHAPE, eager_accepts, operands
from onnxscript_nanfix.guards._declaration import GUARDS
from onnxscript_nanfix.measuring.probe import probes
from onnxscript_nanfix.targets.target import DTYPES

FAMILIES = CALLS | WITHOUT_CASES
FLOATS = ("float32", "float16", "bfloat16")


def typed(model):
    return ir.from_proto(onnx.shape_inference.infer_shapes(model))


def _exported(calls, args, door, **fixes):
    with warnings.catch_warnings(action="ignore"):
        return export_program(Function(expressions(calls, "x y")), args, door, fixes).model_proto


def _stock(call, args):
    """None if there is no such graph."""
    try:
        return _exported([call], args, "stock")
    except torch.onnx.OnnxExporterError:
        return None


def of_calls(calls, dtype, shape=SHAPE, **fixes):
    """For each call that eager takes, our model and a function that gives the stock one."""
    args = operands(getattr(torch, dtype), shape)
    if not (calls := exportable([call for call in calls if eager_accepts(call, args)], args)):
        return
    # One export for all, since each takes time.
    whole = _exported(calls, args, "export", **fixes)
    names = list(expressions(calls, "x y")(*args))
    owners = [name if name in calls else name.rpartition("[")[0] for name in names]
    for call in calls:
        part = ir.from_proto(whole)
        pairs = zip(owners, part.graph.outputs, strict=True)
        part.graph.outputs[:] = [value for owner, value in pairs if owner == call]
        common.RemoveUnusedNodesPass()(part)
        yield call, ir.to_proto(part), functools.partial(_stock, call, args)


def of_guards(dtype, target="onnxruntime"):
    """The same for each witness that `repair` changes."""
    for op_type in GUARDS:
        for number, probe in enumerate(probes(op_type, DTYPES[dtype])):
            bare = probe.model()
            with warnings.catch_warnings(action="ignore"):
                repaired = nanfix.repair(bare, target=target)
            if repaired != bare:
                yield f"{op_type} {number}", repaired, lambda bare=bare: bare
