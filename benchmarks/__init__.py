"""Measurements, not tests. Each module rewrites its section of docs/performance.md."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
