"""Widen a plan until the model is as good as float32 on the calibration inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxscript_nanfix.comparing import searching
from onnxscript_nanfix.float16.planning import PRODUCTS, Plan, is_table
from onnxscript_nanfix.float16.verifying import Result, Verifier
from onnxscript_nanfix.graphs.typing import MOVING, float_dtype

# The distance that a conversion aims at, which leaves room for other inputs than those it saw.
_AIM = 2 / 3
# A distance at which the outputs are garbage.
_RUINED = 16
_ROUNDS = 12
# Among so many nodes, a small error is their sum, and trials are slow.
_TOO_MANY_TO_TRY = 4000
_ROUNDING = "in float16 its rounding moved the outputs too far"
# How many runs of products are told apart, when no single step is to blame.
_GROUPS = 36
# The share of the matrix work and of the weights that may go to float32 for the sake of a margin.
_SPARE = 0.2


def _widen_one_step(plan: Plan, verifier: Verifier, seen: Result) -> bool:
    """Widen the step at which the damage appears, if that mends most of it or it is dire."""
    nodes, is_dire = plan.narrow_nodes(), seen.is_dire or seen.distance > _RUINED

    def is_as_bad(narrow: Sequence[ir.Node]) -> bool:
        found = verifier.trial(narrow)
        return found.is_dire if seen.is_dire else found.distance >= seen.distance / 2

    last = searching.first(nodes[:-1], is_as_bad)
    values = list(filter(float_dtype, nodes[last].outputs))
    step = {nodes[last], *(use.node for value in values for use in value.uses())}
    rest = [node for node in nodes if node not in step]
    if not is_dire and verifier.trial(rest).distance > seen.distance / 4:
        return False
    plan.keep(step, _ROUNDING)
    return True


def _widen_the_cheap(plan: Plan) -> None:
    plan.keep((n for n in plan.narrow_nodes() if n.op_type not in PRODUCTS | MOVING), _ROUNDING)


def _widen_broadly(plan: Plan, verifier: Verifier, aim: float) -> Result:
    """For rounding that the model magnifies, wherever it arises.

    Other inputs may magnify it more, so all that is cheap goes to float32, not just enough.
    """
    _widen_the_cheap(plan)
    products = [node for node in plan.narrow_nodes() if node.op_type in PRODUCTS or is_table(node)]
    size = math.ceil(len(products) / _GROUPS)
    groups = [products[start : start + size] for start in range(0, len(products), size or 1)]
    # Independent errors add as squares.
    groups.sort(key=lambda g: -(verifier.trial(g).distance ** 2) / (plan.burden(g) + 1e-3))
    for group in list(groups):
        if plan.burden({*plan.reasons, *group}.intersection(plan.nodes)) <= _SPARE:
            plan.keep(group, _ROUNDING)
            groups.remove(group)
    while (seen := verifier.verify()).distance > 1 and groups:
        plan.keep(groups.pop(0), _ROUNDING)
        # A model that is this touchy gets a wider margin.
        while groups and verifier.trial(plan.narrow_nodes()).distance > aim**3:
            plan.keep(groups.pop(0), _ROUNDING)
    return seen


def widen(plan: Plan, verifier: Verifier, *, with_a_margin: bool) -> Result:
    seen, aim = verifier.verify(), _AIM if with_a_margin else 1
    if aim < seen.distance < _RUINED and not seen.is_dire and len(plan.nodes) > _TOO_MANY_TO_TRY:
        _widen_the_cheap(plan)
        if (seen := verifier.verify()).distance <= 1:
            return seen
    for _ in range(_ROUNDS):
        if seen.distance <= aim or not plan.narrow_nodes():
            break
        if not _widen_one_step(plan, verifier, seen):
            seen = _widen_broadly(plan, verifier, aim)
            break
        seen = verifier.verify()
    if seen.distance > 1:
        raise ValueError(
            "The model can't be converted: even with its worst steps in float32, it fails on "
            f"the calibration inputs, with a lowest cosine of {seen.cosine:.5f}."
        )
    return seen
