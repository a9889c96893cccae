import os
import zlib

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
    parser.addoption(
        "--one-in", type=int, default=1, help="run about one test in so many, always the same ones"
    )


def pytest_collection_modifyitems(config, items):
    # By name, so that a new test moves no other in or out.
    step = config.getoption("--one-in")
    left_out = {item for item in items if zlib.crc32(item.nodeid.encode()) % step}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
