"""The provider under test is the one that really runs."""

import json
import sys
from pathlib import Path
from unittest import mock

import onnx.parser
import onnxruntime
import pytest
import torch

from e2e import harness
from e2e.cuda import imitation
from onnxscript_nanfix.runtimes import onnxruntime as runner
from onnxscript_nanfix.runtimes.onnxruntime import CUDA, open_session


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_profile_has_the_guarded_nodes_on_it(provider, export, tmp_path, dtype):
    x = harness.noise(4, 8, dtype=dtype)
    exported = export(lambda x: (x @ x.T).relu().clamp(max=3).softmax(1).amax(0), x, door="export")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = open_session(exported.program.model_proto.SerializeToString(), options, provider)
    harness.run_session(session, [x])
    events = json.loads(Path(session.end_profiling()).read_bytes())
    kernels = [e["args"] for e in events if e["name"].endswith("_kernel_time")]
    ran = {(each["op_name"], each["provider"]) for each in kernels}
    assert {"ReduceMax", "Where"} <= {op_type for op_type, _ in ran}
    assert {op_type for op_type, where in ran if where != provider} <= {"MemcpyFromHost"}


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fallback_is_an_error(export):
    model = export(torch.neg, torch.ones(2)).program.model_proto.SerializeToString()
    with pytest.raises(RuntimeError, match="is not available"):
        harness.open_session(model, "AbsentExecutionProvider", "on")


def test_cuda_is_opened_with_its_libraries_and_without_tf32_or_a_fallback(monkeypatch):
    module = mock.Mock()
    module.InferenceSession.return_value.get_providers.return_value = [CUDA]
    monkeypatch.setitem(sys.modules, "onnxruntime", module)
    monkeypatch.setattr(runner, "_preload_cuda", runner._preload_cuda.__wrapped__)
    open_session(b"", None, CUDA).disable_fallback.assert_called_once()
    assert module.mock_calls[:2] == [
        mock.call.preload_dlls(),
        mock.call.InferenceSession(b"", None, providers=[(CUDA, {"use_tf32": "0"})]),
    ]


@pytest.mark.parametrize(
    ("dtype", "chosen"),
    [("float", (CUDA, {"use_tf32": "0"})), ("float16", CUDA), ("bfloat16", CUDA)],
)
def test_a_16_bit_model_gets_the_kernels_that_its_users_get(dtype, chosen):
    to = onnx.TensorProto.DataType.Value(dtype.upper())
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        g(float[2] x) => (float[2] y) {{ h = Cast<to = {to}>(x)  y = Cast<to = 1>(h) }}""")
    with imitation.imitating(), mock.patch.object(onnxruntime, "InferenceSession") as opened:
        opened.return_value.get_providers.return_value = [CUDA]
        runner.OnnxRuntime(CUDA).load(model)
    assert opened.call_args.kwargs["providers"] == [chosen]
