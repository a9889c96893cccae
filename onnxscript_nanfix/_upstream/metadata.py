"""What torch's exporter records on the nodes that it makes."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

FX_NODE, STACK_TRACE = "pkg.torch.onnx.fx_node", "pkg.torch.onnx.stack_trace"
_LIBRARY_FRAME = re.compile(r"[/\\](torch|onnxscript_nanfix[/\\]capture)[/\\]|<eval_with_key>")


def parse_fx_node(text: str | None) -> tuple[str, str] | None:
    """The name and the operator, such as "aten.add.Tensor", in a printed node of a program."""
    match = re.match(r"%(\w+) .*?target=(?:torch\.ops\.)?([\w.]+)", text or "")
    return (match[1], match[2]) if match else None


def source_line(stack_trace: str | None) -> str | None:
    """The file and line of the innermost frame that is the user's."""
    frames = re.findall(r'^\s*File "(.+)", line (\d+)', stack_trace or "", re.MULTILINE)
    own = [frame for frame in frames if not _LIBRARY_FRAME.search(frame[0])]
    return ":".join((own or frames)[-1]) if frames else None


def recorded_fx_node(node: ir.Node) -> tuple[str, str] | None:
    return parse_fx_node(node.metadata_props.get(FX_NODE))


def recorded_source(node: ir.Node) -> str | None:
    return source_line(node.metadata_props.get(STACK_TRACE))
