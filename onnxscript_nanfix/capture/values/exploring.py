"""Capture the other side of each branch on values. That takes no input that goes there."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable

from torch.export import ExportedProgram
from torch.fx import Node

from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.capture import frames, programs
from onnxscript_nanfix.capture.calls import written
from onnxscript_nanfix.capture.patching import Session
from onnxscript_nanfix.capture.values import markers
from onnxscript_nanfix.capture.values.deciding import Decision, Script
from onnxscript_nanfix.capture.values.evaluating import storage

MOST_WAYS = 8
_MOST_CAPTURES = 64
PAST_THE_LIMIT = f"the model has more than {MOST_WAYS} ways"


@dataclasses.dataclass(frozen=True)
class Attempt:
    session: Session
    error: Exception | None = None


@dataclasses.dataclass
class Ways:
    """The captures of a model at one size. Eager raises on a script that is in neither field."""

    sessions: list[Session] = dataclasses.field(default_factory=list)
    # Why there is no capture for a script.
    gaps: dict[Script, str] = dataclasses.field(default_factory=dict)


def _reading_state(program: ExportedProgram) -> set[Node]:
    """The nodes that depend on a weight or a buffer that the program changes."""
    nodes, value_of = program.graph.nodes, programs.value_of
    changed = (x for node in nodes for x in written(node.target, node.args, node.kwargs))
    storages = {storage(value_of(x)) for x in changed if isinstance(x, Node)}
    found = {n for n in nodes if programs.is_weight(n) and storage(value_of(n)) in storages}
    for node in nodes if found else ():
        if found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def _open_decisions(session: Session, start: int) -> list[tuple[Script, Decision]]:
    """Those that another call may decide otherwise, each with the script of its other side."""
    decisions, answers, program = (
        session.decider.decisions,
        session.decider.answers,
        session.captured,
    )
    unsteady = set()
    if program is not None and any(each.is_known for each in decisions):
        state = _reading_state(program)
        unsteady = {n for n, node in enumerate(markers.conditions(program)) if node in state}
    return [
        ((*answers[:number], not each.answer if each.is_branch else None), each)
        for number, each in enumerate(decisions)
        if number >= start and (not each.is_known or number in unsteady)
    ]


class _Explorer:
    """Breadth first, so that the limit takes the ways that differ most from the example's."""

    def __init__(self, capture: Callable[[Script], Attempt]) -> None:
        self._capture, self._captures = capture, 0
        self.ways = Ways()
        self._pending: collections.deque[tuple[Script, Decision]] = collections.deque()
        # By a site and its answer, whether the model was seen to raise there.
        self._raises: dict[Hashable, bool] = {}

    def run(self, first: Attempt) -> None:
        self._take(first, ())
        while self._pending:
            self._visit(*self._pending.popleft())

    def _take(self, attempt: Attempt, script: Script) -> None:
        if attempt.error is None:
            self.ways.sessions.append(attempt.session)
        elif not frames.is_refusal(attempt.error):
            reason = f"torch.export stops there ({first_line(root_cause(attempt.error))})"
            self.ways.gaps[attempt.session.decider.answers] = reason
        self._pending += _open_decisions(attempt.session, len(script))

    def _has_room(self, decision: Decision) -> bool:
        """A large model that branches in every layer gains nothing from a way for a few of them."""
        sessions = self.ways.sessions
        is_large = bool(sessions) and programs.is_large(sessions[0].captured)  # type: ignore[arg-type]
        alike = sum(each.site == decision.site for _, each in self._pending) if is_large else 0
        return len(sessions) + (alike if len(sessions) == 1 else 0) < MOST_WAYS

    def _visit(self, script: Script, decision: Decision) -> None:
        if not decision.is_branch:
            self.ways.gaps[script] = "Python reads it as a plain number"
            return
        key = decision.site, script[-1]
        if self._raises.get(key) and self._captures >= MOST_WAYS:
            return
        is_refused = self._raises.get(key) is False and not self._has_room(decision)
        if is_refused or self._captures >= _MOST_CAPTURES:
            self._refuse(script, decision)
            return
        attempt, self._captures = self._capture(script), self._captures + 1
        is_final = len(attempt.session.decider.decisions) == len(script)
        is_raised = attempt.error is not None and frames.is_refusal(attempt.error)
        self._raises[key] = self._raises.get(key, True) and is_raised and is_final
        if is_raised or self._has_room(decision):
            self._take(attempt, script)
        else:
            self._refuse(script, decision)

    def _refuse(self, script: Script, decision: Decision) -> None:
        """With all others at its site."""
        alike = [each for each in self._pending if each[1].site == decision.site]
        for each in alike:
            self._pending.remove(each)
        self.ways.gaps |= dict.fromkeys([script, *(each for each, _ in alike)], PAST_THE_LIMIT)


def explore(first: Attempt, capture: Callable[[Script], Attempt]) -> Ways:
    explorer = _Explorer(capture)
    explorer.run(first)
    return explorer.ways
