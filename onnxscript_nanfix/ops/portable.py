"""Operators whose plain node is right on ONNX Runtime's CPU provider, but not elsewhere."""

from __future__ import annotations

from onnxscript_nanfix.formulas.basics import NAN
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces

PORTABLE = declare(
    "portable",
    "On OpenVINO and TVM, relu, maximum, exp, topk and their kin lose a NaN.",
    Witness("torch.relu(x)", {"x": [NAN, -2.0, 3.0]}),
    ulp=4,
    target="portable",
)

retraces(
    PORTABLE,
    *("relu", "relu6", "maximum", "minimum", "isnan", "exp", "prims::exp", "logsumexp"),
    *("_softmax", "topk", "histc"),
)
