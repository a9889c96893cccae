"""What the WebGPU provider gets wrong even with its target: webgpu_exceptions.toml."""

import tomllib
from pathlib import Path

ENTRIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["exception"]
REASONS = {test: entry["reason"] for entry in ENTRIES for test in entry["tests"]}
