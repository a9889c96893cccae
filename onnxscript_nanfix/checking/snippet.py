"""A few operators of a program, as a model of their own and as a stand-alone script."""

from __future__ import annotations

import base64
import io
import math
import operator
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from onnxscript_nanfix.capture.calls import is_pointwise
from onnxscript_nanfix.capture.inputs import to_array
from onnxscript_nanfix.capture.programs import is_promotion, is_weight

# Inputs up to this size are written out as numbers.
_LITERAL_SIZE = 64

_SCRIPT = '''\
"""An export that differs from eager PyTorch. Prints both, and exits with 1 if they differ."""

import base64
import io
import sys
from math import inf, nan

import numpy as np
import onnxruntime
import torch

FOUND_AT = {where!r}


{model}

def unpack(text):
    return torch.from_numpy(np.load(io.BytesIO(base64.b64decode(text)))["arr_0"])


args = (
{args})
model = Model().eval()
program = torch.onnx.export(model, args, opset_version={opset}, verbose=False)
session = onnxruntime.InferenceSession(
    program.model_proto.SerializeToString(), providers=[{provider!r}]
)
feeds = {{each.name: arg.numpy() for each, arg in zip(session.get_inputs(), args)}}
(actual,) = session.run(None, feeds)
expected = model(*args).numpy()
if {zeros_matter}:  # The sign of a zero is what differs, and its reciprocal shows it.
    with np.errstate(divide="ignore"):
        actual, expected = 1 / actual, 1 / expected
print("eager:", repr(expected))
print("onnx: ", repr(actual))
same = (actual.dtype, actual.shape) == (expected.dtype, expected.shape) and np.allclose(
    actual, expected, rtol={rtol!r}, atol=0, equal_nan=True
)
sys.exit(0 if same else 1)
'''


class NotPlain(Exception):
    """An operator or an argument can't be written down, as a branch can't."""


def _literal(value: Any) -> str:
    """Python for a value. Strings go through repr, so that no text of a model becomes code."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, torch.device):
        return "'cpu'"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    raise NotPlain(f"An argument of type {type(value).__name__} can't be written down.")


def _tensor(tensor: torch.Tensor) -> str:
    if tensor.numel() <= _LITERAL_SIZE:
        text = f"torch.tensor({_literal(tensor.tolist())}, dtype={tensor.dtype})"
        return text if tensor.numel() else f"{text}.reshape({list(tensor.shape)})"
    packed = io.BytesIO()
    np.savez_compressed(packed, to_array(tensor))
    lines = textwrap.wrap(base64.b64encode(packed.getvalue()).decode(), 88)
    return "unpack(\n" + "".join(f"        {line!r}\n" for line in lines) + "    )"


def _function(target: Any) -> str:
    parts = str(target).split(".")
    if len(parts) != 3 or not all(part.isidentifier() for part in parts):
        raise NotPlain(f"{target} is no plain operator.")
    return f"torch.ops.{target}"


class Snippet:
    def __init__(self, nodes: Sequence[Node], values: Mapping[Node, Any]) -> None:
        self._values = values
        self._names: dict[Node, str] = {}
        self.args: list[torch.Tensor] = []
        self._is_pointwise = all(is_pointwise(node.target) for node in nodes)
        body: list[str] = []
        for node in nodes:
            if not is_promotion(node):
                expression = self._expression(node)
                self._names[node] = f"v{len(body)}"
                body.append(f"        {self._names[node]} = {expression}\n")
        result = self._argument(nodes[-1])
        parameters = "".join(f", x{position}" for position in range(len(self.args)))
        self._model_source = (
            f"class Model(torch.nn.Module):\n    def forward(self{parameters}):\n"
            f"{''.join(body)}        return {result}\n"
        )

    def _expression(self, node: Node) -> str:
        args = [self._argument(each) for each in node.args]
        if node.target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        args += [f"{key}={self._argument(each)}" for key, each in node.kwargs.items()]
        function = _function(node.target)
        if any(map(is_promotion, node.all_input_nodes)):
            # Promotion may have changed the overload, so torch picks it anew.
            function = function.rpartition(".")[0]
        return f"{function}({', '.join(args)})"

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._argument, argument))}]"
        if not isinstance(argument, Node):
            return _literal(argument)
        if is_promotion(argument):
            # The exporter put it there, and will again.
            return self._argument(argument.args[0])
        if argument not in self._names:
            value = self._values[argument]
            if not torch.is_tensor(value):
                return _literal(value)
            if value.dim() == 0 and is_weight(argument):
                return _tensor(value)  # A constant, as the optimizer saw it.
            self._names[argument] = f"x{len(self.args)}"
            self.args.append(value.detach().cpu().clone(memory_format=torch.contiguous_format))
        return self._names[argument]

    def model(self) -> torch.nn.Module:
        """The very model of the script, so that what was tried is what gets reported."""
        scope: dict[str, Any] = {"torch": torch, "inf": math.inf, "nan": math.nan}
        exec(self._model_source, scope)
        return scope["Model"]().eval()

    def shrink_to(self, index: tuple[int, ...]) -> None:
        """Keep only the element at this index of the result, if that is all it depends on."""
        if not self._is_pointwise:
            return
        shape = torch.broadcast_shapes(*(x.shape for x in self.args))
        if len(shape) == len(index) and math.prod(shape) > _LITERAL_SIZE:
            self.args = [
                x.expand(shape)[index].reshape(1).clone() if x.dim() else x for x in self.args
            ]

    def script(
        self, *, where: str, opset: int, provider: str, rtol: float, zeros_matter: bool
    ) -> str:
        args = "".join(f"    {_tensor(x)},\n" for x in self.args)
        return _SCRIPT.format(
            where=where,
            model=self._model_source,
            args=args,
            opset=opset,
            provider=provider,
            rtol=rtol,
            zeros_matter=zeros_matter,
        )
