"""Run a graph on real tensors while torch is still tracing it."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import containing, eager
from onnxscript_nanfix.capture.calls import pytree, written
from onnxscript_nanfix.capture.eager import storage
from onnxscript_nanfix.capture.inputs import has_values

UNKNOWN = object()


class Evaluator(contextlib.ExitStack):
    """Each node runs once, and writes only to copies.

    Args:
        given: For each placeholder, its value or `UNKNOWN`.
        draws: Whether random operators run. Otherwise their results are unknown.
    """

    def __init__(self, tracer: Any, given: Sequence[Any], *, draws: bool) -> None:
        super().__init__()
        self._tracer, self._draws = tracer, draws
        placeholders = list(tracer.graph.find_nodes(op="placeholder"))
        if len(placeholders) != len(given):
            raise _upstream.unsupported("the order of the inputs of a graph that is being traced")
        self._values: dict[Node, Any] = {}
        self._spoiled: set[int] = set()
        # Every mode that torch traces with belongs to a thread, so another thread runs in eager.
        self._thread = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        self._restoring = contextlib.ExitStack()
        self.callback(lambda: self._thread.submit(self._restoring.close).result())
        self._thread.submit(self._begin, placeholders, given).result()

    def _begin(self, placeholders: Sequence[Node], given: Sequence[Any]) -> None:
        self._restoring.enter_context(containing.preserving_random_state())
        self._values = {
            node: self._borrowed(x) for node, x in zip(placeholders, given, strict=True)
        }

    def _borrowed(self, x: Any) -> Any:
        if not has_values(x):
            return UNKNOWN
        return eager.copied_on_write([x])[0] if torch.is_tensor(x) else x

    def value(self, node: Node) -> Any:
        return self._thread.submit(self._catch_up, node).result()

    def _catch_up(self, wanted: Node) -> Any:
        for node in self._tracer.graph.nodes:
            if node not in self._values:
                self._values[node] = self._run(node)
        return self._known(wanted)

    def _known(self, node: Node) -> Any:
        value = self._values[node]
        is_spoiled = self._spoiled and torch.is_tensor(value) and storage(value) in self._spoiled
        return UNKNOWN if is_spoiled else value

    def _run(self, node: Node) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            return self._borrowed(torch.fx.graph_module._get_attr(self._tracer.root, target))
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._known)
        changed = list(filter(torch.is_tensor, written(target, args, kwargs)))
        is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        is_known = all(each is not UNKNOWN for each in pytree.tree_leaves((args, kwargs)))
        if is_known and (self._draws or not is_random):
            with contextlib.suppress(Exception), torch.no_grad():
                return target(*args, **kwargs)
        self._spoiled.update(map(storage, changed))
        return UNKNOWN
