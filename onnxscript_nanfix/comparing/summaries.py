"""A few numbers on each float value of a model, kept in place of the value."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import parts, subgraphs
from onnxscript_nanfix.comparing.comparer import is_float
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.graphs.retyping import release
from onnxscript_nanfix.graphs.typing import float_dtype, is_control_flow, reads
from onnxscript_nanfix.runtimes import Feeds, Runtime

_BLOCK = 1 << 22


@dataclasses.dataclass(frozen=True)
class Summary:
    dtype: str
    shape: tuple[int, ...]
    # Of the finite elements: the ends, and the smallest magnitude but for 0.
    low: float = np.inf
    high: float = -np.inf
    smallest: float = np.inf
    zeros: int = 0
    nans: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, array: np.ndarray) -> Summary:
        result, flat = cls(array.dtype.name, array.shape), array.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            x = flat[start : start + _BLOCK]
            x = x.astype(np.float32) if x.itemsize < 4 else x
            nans, finite = 0, x
            if not np.isfinite([x.min(), x.max()]).all():
                nans, finite = int(np.isnan(x).sum()), x[np.isfinite(x)]
            size = np.abs(finite)
            zeros = size.size - int(np.count_nonzero(size))
            smallest = (size[size > 0] if zeros else size).min(initial=np.inf)
            ends = (finite.min(initial=np.inf), finite.max(initial=-np.inf), smallest)
            result |= cls("", (), *map(float, ends), zeros, nans, x.size - finite.size - nans)  # type: ignore[arg-type,call-arg]
        return result

    def __or__(self, other: Summary) -> Summary:
        ends = (
            min(self.low, other.low),
            max(self.high, other.high),
            min(self.smallest, other.smallest),
        )
        counts = (
            self.zeros + other.zeros,
            self.nans + other.nans,
            self.infinities + other.infinities,
        )
        return Summary(self.dtype, self.shape, *ends, *counts)

    @property
    def largest(self) -> float:
        return max(-self.low, self.high, 0.0)

    @property
    def specials(self) -> tuple[int, int]:
        return self.nans, self.infinities

    @property
    def tiny(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).smallest_subnormal)

    def __str__(self) -> str:
        span = [f"{self.low:.4g} to {self.high:.4g}"] * (self.low <= self.high)
        counts = {"NaN": self.nans, "infinite": self.infinities}
        return ", ".join([*span, *(f"{n} {what}" for what, n in counts.items() if n)]) or "empty"


class _Survey:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.found: dict[str, Summary] = {}
        self.reached: set[str | None] = set()

    def _add(self, name: str, array: object) -> None:
        if isinstance(array, np.ndarray) and is_float(array):
            summary = Summary.of(array)
            self.found[name] = self.found[name] | summary if name in self.found else summary

    def _enter(self, side: Side, node: ir.Node, read: dict[str, Any]) -> None:
        reached = set(self.reached)
        try:
            body, feeds = subgraphs.entered(side, node, read)
            if feeds:
                self.graph(body, feeds, lambda _: None)
        except Exception:
            # Some run only in their place, such as a Scan that takes its shapes from outside.
            self.reached = reached

    def graph(
        self, model: ir.Model, feeds: Sequence[Feeds], progress: Callable[[float], None]
    ) -> None:
        self.reached.update(node.name for node in model.graph)
        for name, value in model.graph.initializers.items():
            if name not in self.found and float_dtype(value) and value.const_value is not None:
                self._add(name, value.const_value.numpy())
                release(value.const_value)
        for each in feeds:
            for name, array in each.items():
                self._add(name, array)
        constants = (node.outputs[0] for node in model.graph if node.op_type == "Constant")
        names = {*parts.tensors_of(model), *(str(v.name) for v in constants if float_dtype(v))}
        # What each If, Loop and Scan still waits for, on each input.
        flows = {
            node: {str(v.name) for v in reads(node) if v in node.inputs or not v.is_initializer()}
            for node in filter(is_control_flow, model.graph)
        }
        read: dict[tuple[int, ir.Node], dict[str, Any]] = collections.defaultdict(dict)
        wanted = names.union(*flows.values())
        for done, (position, name, array) in enumerate(
            parts.watch(model, feeds, self._runtime, wanted), 1
        ):
            if name in names:
                self._add(name, array)
            for node in (each for each in flows if name in flows[each]):
                read[position, node][name] = array
                if len(read[position, node]) == len(flows[node]):
                    side = Side(model, self._runtime, feeds[position])
                    self._enter(side, node, {**side.feeds, **read.pop((position, node))})
            progress(done / (len(wanted) * len(feeds)))


def summarize(
    model: ir.Model,
    feeds: Sequence[Feeds],
    runtime: Runtime,
    progress: Callable[[float], None] = lambda _: None,
) -> tuple[dict[str, Summary], set[str | None]]:
    """By name, over all the inputs together. Also gives the names of the nodes that were run."""
    survey = _Survey(runtime)
    survey.graph(model, feeds, progress)
    return survey.found, survey.reached
