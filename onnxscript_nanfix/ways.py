"""Join the ways that values take through a model, and check for those that have none."""

from __future__ import annotations

import collections
import functools
import itertools
import os
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.capture import state
from onnxscript_nanfix.capture.sizes.paths import Path, Plan
from onnxscript_nanfix.capture.values import markers
from onnxscript_nanfix.capture.values.deciding import Decision, Script
from onnxscript_nanfix.graphs import joining
from onnxscript_nanfix.passes.size_checks import OF_VALUES

_STATE = "the model's state changes only on another way"


def _parts_at(script: Script, answers: Script, number: int) -> bool:
    """Whether a script has the same first answers, and another for this decision."""
    is_alike = len(script) > number and script[:number] == answers[:number]
    return is_alike and script[number] != answers[number]


def _text(decision: Decision) -> str:
    line = printable(os.path.basename(decision.source or "an unknown line"))
    which = "that go the other way" if decision.is_branch else f"other than {decision.answer}"
    return f"{OF_VALUES}{which}, at {line}"


class ValueChecks:
    """The decisions whose other side has no way in the file.

    Args:
        carried: The names of the model's state.
        trusts_weights: Whether a decision on weights alone needs no check.
    """

    def __init__(self, plan: Plan, carried: Collection[str], *, trusts_weights: bool) -> None:
        # By a check's text and by the way, the numbers of the decisions.
        self._numbers: dict[str, dict[Path, list[int]]] = collections.defaultdict(dict)
        # By its line, a decision on which eager wouldn't raise, and why the file does.
        self.reasons: dict[str, tuple[Decision, str]] = {}
        for path in plan.paths:
            for way in path.ways:
                self._collect(path, way, carried, trusts_weights)

    def _collect(
        self, path: Path, way: Path, carried: Collection[str], trusts_weights: bool
    ) -> None:
        decider, nodes = way.session.decider, markers.conditions(way.exported)
        answers, scripts = decider.answers, [each.session.decider.answers for each in path.ways]
        for number, decision in enumerate(decider.decisions):
            if any(_parts_at(each, answers, number) for each in scripts):
                continue
            reasons = [why for each, why in path.gaps.items() if _parts_at(each, answers, number)]
            if decision.is_known and not reasons:
                if carried and state.sources(way.exported, [nodes[number]]).intersection(carried):
                    reasons = [_STATE]
                elif trusts_weights:
                    continue
            self._numbers[_text(decision)].setdefault(way, []).append(number)
            if reasons:
                self.reasons.setdefault(
                    decision.source or "an unknown line", (decision, reasons[0])
                )

    @property
    def texts(self) -> list[str]:
        return list(self._numbers)

    def add_outputs(self, way: Path, model: ir.Model) -> None:
        """Before the outputs that say whether each decision holds, whether each check fails."""
        graph = model.graph
        holds = [graph.outputs.pop() for _ in way.session.decider.decisions][::-1]

        def op(op_type: str, *inputs: ir.Value, **attributes: ir.TensorProtocol) -> ir.Value:
            graph.append(node := ir.node(op_type, inputs, attributes))
            node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.BOOL, ir.Shape([])
            return node.outputs[0]

        for position, numbers in enumerate(self._numbers.values()):
            if way in numbers:
                own = [holds[number] for number in numbers[way]]
                fails = op("Not", functools.reduce(functools.partial(op, "And"), own))
            else:
                fails = op("Constant", value=ir.tensor(np.array(False)))
            fails.name = f"fails_check_{position}"
            graph.outputs.append(fails)
        graph.outputs.extend(holds)


def joined(
    ways: Sequence[Path], models: Mapping[Path, ir.Model], weights: Collection[str], kept: int = 0
) -> ir.Model:
    """One model, with the outputs of only the first `kept` decisions, on which the ways agree."""
    answers = [way.session.decider.answers for way in ways]
    columns = zip(*answers, strict=False)
    count = len(list(itertools.takewhile(lambda each: len(set(each)) == 1, columns)))
    if len(ways) == 1:
        model = models[ways[0]]
    else:
        when = [
            way for way, each in zip(ways, answers, strict=True) if each[count] == answers[0][count]
        ]
        otherwise = [way for way in ways if way not in when]
        first, second = (joined(each, models, weights, count + 1) for each in (when, otherwise))
        model = joining.join(first, second, count + 1, weights)
    for _ in range(count - kept):
        model.graph.outputs.pop()
    return model
