"""The provider under test is the one that really runs."""

import onnx.parser
import onnxruntime
import pytest
import torch

from e2e import harness

MODEL = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 18]> g(float[2] x) => (float[2] y) { y = Neg(x) }'
).SerializeToString()


def test_it_runs_a_node_by_itself(provider):
    options = onnxruntime.SessionOptions()
    if provider != "CPUExecutionProvider":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(MODEL, options, providers=[provider])
    assert session.get_providers()[0] == provider
    assert harness.run_session(session, torch.ones(2))[0].tolist() == [-1, -1]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fallback_is_an_error():
    with pytest.raises(RuntimeError, match="is not available"):
        harness.open_session(MODEL, "AbsentExecutionProvider", "on")
