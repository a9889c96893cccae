"""Export, run on a real runtime, compare with eager."""

import os

# ONNX Runtime reads this once, when it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
