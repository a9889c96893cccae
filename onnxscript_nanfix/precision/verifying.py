"""Widen a plan until the model is as good as float32 on the calibration inputs."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxscript_nanfix.comparing import parts, tolerances
from onnxscript_nanfix.comparing.damage import Damage, Level, damage
from onnxscript_nanfix.comparing.report import counted
from onnxscript_nanfix.graphs.typing import float_dtype
from onnxscript_nanfix.precision.narrowing import narrowed
from onnxscript_nanfix.precision.planning import MOVING, PRODUCTS, Plan
from onnxscript_nanfix.precision.summaries import Summary
from onnxscript_nanfix.runtimes import Feeds
from onnxscript_nanfix.runtimes.strict import Strict

_ROUNDS = 12
_ROUNDING = "in float16 its rounding moved the outputs too far"
# How many runs of products are told apart, when no single step is to blame.
_GROUPS = 36
# The share of the matrix work that may go to float32 for the sake of a margin.
_SPARE = 0.2


def work(node: ir.Node, seen: Mapping[str, Summary]) -> float:
    """The multiplications of a product."""
    values = (*node.inputs[:2], node.outputs[0])
    if node.op_type not in PRODUCTS or not all(v is not None and v.name in seen for v in values):
        return 0
    a, b, result = (seen[str(each.name)].shape for each in values if each is not None)
    if node.op_type.startswith("Conv"):
        return math.prod(result if node.op_type == "Conv" else a) * math.prod(b[1:])
    return math.prod(result) * a[-1 - node.attributes.get_int("transA", 0)]


class Search:
    def __init__(
        self,
        model: ir.Model,
        plan: Plan,
        seen: Mapping[str, Summary],
        feeds: list[Feeds],
        progress: Callable[[str], None],
    ) -> None:
        self._model, self._plan, self._feeds, self._progress = model, plan, feeds, progress
        self._expected = parts.outputs_of(model, feeds, Strict())
        self.work = {node: work(node, seen) for node in plan.nodes}
        # The input on which steps are tried: the one that fared worst.
        self._worst = 0

    def narrow_nodes(self) -> list[ir.Node]:
        kept = self._plan.settled()
        return [node for node in self._plan.nodes if node not in kept]

    def share(self, nodes: Iterable[ir.Node]) -> float:
        return sum(map(self.work.__getitem__, nodes)) / (sum(self.work.values()) or 1)

    def _damages(self, nodes: Collection[ir.Node], runs: Sequence[int]) -> list[Damage]:
        self._progress(f"verifying with {counted(len(nodes), 'node')} in float16")
        model = narrowed(self._model, nodes)
        actual = parts.outputs_of(model, [self._feeds[run] for run in runs], Strict())
        return [damage(each, self._expected[run]) for each, run in zip(actual, runs, strict=True)]

    def _try(self, nodes: Collection[ir.Node]) -> Damage:
        return self._damages(nodes, [self._worst])[0]

    def _verify(self) -> Damage:
        found = self._damages(self.narrow_nodes(), range(len(self._feeds)))
        self._worst = max(range(len(found)), key=lambda run: (found[run].level, found[run].error))
        return dataclasses.replace(found[self._worst], cosine=min(each.cosine for each in found))

    def _widen_one_step(self, seen: Damage) -> bool:
        """Widen the step at which the damage appears, if that mends most of it or it is dire."""
        nodes, is_dire = (
            self.narrow_nodes(),
            seen.level >= Level.GROSS and not 0 < seen.error < tolerances.DAMAGE[1],
        )

        def is_as_bad(found: Damage) -> bool:
            return found.level >= seen.level if is_dire else found.error >= seen.error / 2

        last = bisect.bisect_left(
            range(len(nodes) - 1), True, key=lambda i: is_as_bad(self._try(nodes[: i + 1]))
        )
        values = list(filter(float_dtype, nodes[last].outputs))
        step = {nodes[last], *(use.node for value in values for use in value.uses())}
        if not is_dire and self._try([n for n in nodes if n not in step]).error > seen.error / 4:
            return False
        self._plan.keep(step, _ROUNDING)
        return True

    def _widen_broadly(self) -> Damage:
        """For rounding that the model magnifies, wherever it arises.

        Other inputs may magnify it more, so all that is cheap goes to float32, not just enough.
        """
        cheap = (node for node in self.narrow_nodes() if node.op_type not in PRODUCTS | MOVING)
        self._plan.keep(cheap, _ROUNDING)
        products = [node for node in self.narrow_nodes() if node.op_type in PRODUCTS]
        size = -(-len(products) // _GROUPS)
        groups = [products[start : start + size] for start in range(0, len(products), size or 1)]
        # Independent errors add as squares.
        groups.sort(key=lambda group: -(self._try(group).error ** 2) / (self.share(group) + 1e-3))
        for group in list(groups):
            if self.share(self.narrow_nodes()) - self.share(group) >= 1 - _SPARE:
                self._plan.keep(group, _ROUNDING)
                groups.remove(group)
        while not _passes(seen := self._verify(), tolerances.CONVERSION_ERRORS[1]) and groups:
            self._plan.keep(groups.pop(0), _ROUNDING)
        return seen

    def run(self) -> Damage:
        seen, (aim, limit) = self._verify(), tolerances.CONVERSION_ERRORS
        for _ in range(_ROUNDS):
            if _passes(seen, aim) or not self.narrow_nodes():
                break
            if not self._widen_one_step(seen):
                seen = self._widen_broadly()
                break
            seen = self._verify()
        if not _passes(seen, limit):
            raise ValueError(
                "The model can't be converted: even with its worst steps in float32, it fails on "
                f"the calibration inputs, with a lowest cosine of {seen.cosine:.5f}."
            )
        return seen


def _passes(seen: Damage, bound: float) -> bool:
    return seen.level < Level.GROSS and seen.error <= bound
