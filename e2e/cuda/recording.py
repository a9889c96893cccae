"""What the CUDA provider of ONNX Runtime 1.32.0 answered on an H100, with CUDA 13.

`h100/recorded.jsonl.xz` has a line for each model: `model` in base64, the feeds of its `runs`, and
in `cuda` the outputs or the error of each. TF32 was off for float32 models. There is no bfloat16.
"""

import base64
import json
import lzma

import numpy as np
import onnx

from e2e.cuda.imitation import H100


def _array(packed):
    return np.frombuffer(base64.b64decode(packed["bytes"]), packed["dtype"]).reshape(
        packed["shape"]
    )


def recorded():
    """Yields each model with its runs: the feeds, and the outputs or the error's text."""
    with lzma.open(H100 / "recorded.jsonl.xz", "rt") as lines:
        for row in map(json.loads, lines):
            feeds = [{name: _array(x) for name, x in each.items()} for each in row["runs"]]
            answers = [y if isinstance(y, str) else list(map(_array, y)) for y in row["cuda"]]
            model = onnx.load_from_string(base64.b64decode(row["model"]))
            yield model, list(zip(feeds, answers, strict=True))
