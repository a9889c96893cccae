import os

# ONNX Runtime reads this once, when it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--provider",
        default="CPUExecutionProvider",
        help="the ONNX Runtime execution provider that the e2e tests run on",
    )
    parser.addoption(
        "--imitated", action="store_true", help="put the imitation in the CUDA provider's place"
    )
    parser.addoption("--target", help="the target that the e2e tests export for")
    parser.addoption(
        "--arm", choices=["neon", "sve"], help="run ONNX Runtime on this emulated processor"
    )
    parser.addoption(
        "--unpatched", action="store_true", help="leave torch's exporter as slow as users have it"
    )
