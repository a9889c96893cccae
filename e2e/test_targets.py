"""Each entry of the data on ONNX Runtime's CPU provider is a fault that it really has."""

import onnx_ir as ir
import pytest

from e2e.runtimes import runners
from e2e.runtimes.proofs import shows
from onnxscript_nanfix.targets import TARGETS

_PREFERRED = {
    ir.DataType.FLOAT: "float32",
    ir.DataType.DOUBLE: "float64",
    ir.DataType.FLOAT16: "float16",
}


@pytest.mark.upstream
@pytest.mark.parametrize(
    "fault", TARGETS["onnxruntime"].faults, ids=lambda fault: f"{fault.op_type}-{fault.symptom}"
)
def test_each_fault_is_real(fault):
    dtype = next(name for dtype, name in _PREFERRED.items() if dtype in fault.dtypes)
    assert shows(fault, dtype, runners.onnxruntime)
