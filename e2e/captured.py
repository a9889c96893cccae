"""torch.export's own program, as a witness that a size is beyond what it captured.

It runs none of this library's code, whose patches could be the very cause of a wrong result.
"""

import re

from torch.onnx._internal.exporter import _capture_strategies, _dynamic_shapes

# How a program says that its inputs break a condition under which it was captured.
_BROKEN_CONDITION = re.compile("Guard failed|Runtime assertion failed|Expected input at")


def capture(model, example, dynamic_shapes):
    """The program that the stock exporter starts from, or None if it has none."""
    shapes, _ = _dynamic_shapes.convert_str_to_export_dim(dynamic_shapes)
    strategy = _capture_strategies.TorchExportNonStrictStrategy()
    return strategy(model, example, {}, shapes).exported_program


def is_beyond(program, inputs, is_wrong):
    """Whether the program refuses these sizes, or gives outputs of which `is_wrong` holds."""
    if program is None:
        return False
    try:
        outputs = program.module()(*inputs)
    except Exception as error:
        return bool(_BROKEN_CONDITION.search(str(error)))
    return bool(is_wrong(outputs))
