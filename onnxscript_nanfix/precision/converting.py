"""`to_float16()`."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.comparing import parts, tolerances
from onnxscript_nanfix.comparing.damage import Damage, Level, damage
from onnxscript_nanfix.comparing.report import counted, listed
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.graphs.retyping import retype
from onnxscript_nanfix.graphs.typing import flattened, float_dtype, subgraphs
from onnxscript_nanfix.passes.guard import GuardPass
from onnxscript_nanfix.precision import feeding, planning
from onnxscript_nanfix.precision.planning import HALF, PRODUCTS, Plan
from onnxscript_nanfix.precision.summaries import Summary, summarize
from onnxscript_nanfix.precision.widening import FLOAT, dtypes_of
from onnxscript_nanfix.runtimes import Feeds
from onnxscript_nanfix.runtimes.strict import Strict
from onnxscript_nanfix.targets import get_target

_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
_ROUNDS = 12
_ROUNDING = "in float16 its rounding spoiled the outputs"
_AS_GIVEN = "the file had it so"
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Conversion:
    model: ir.Model
    # The operator, the name and the reason of each node that stayed in float32.
    kept: list[tuple[str, str, str]]
    # Under "strict", on the calibration inputs.
    cosine: float
    # Of the multiplications in matrix products and convolutions.
    share: float

    def lines(self) -> list[str]:
        by_reason = collections.defaultdict(list)
        for op_type, name, reason in self.kept:
            by_reason[reason].append(f"{op_type} {name!r}")
        kept = [
            f"Kept {counted(len(n), 'node')} in float32, since {why}: {listed(n)}."
            for why, n in by_reason.items()
        ]
        return [
            *(kept or ["No node had to stay in float32."]),
            f"{self.share:.0%} of the matrix work is in float16.",
            f'Verified under "strict": the lowest cosine of a row is {self.cosine:.5f}.',
        ]


def _drop_idle_casts(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        source = node.inputs[0] if node.op_type == "Cast" and not node.domain else None
        if source is not None and float_dtype(source) and source.dtype == node.outputs[0].dtype:
            node.op_type = "Identity"
            node.attributes.clear()
    common.IdentityEliminationPass()(model)


def _in_float32(model: ir.Model) -> set[str | None]:
    """Widen a float16 model in place. Gives the nodes that were in float32 beside its float16."""
    given = {n.name for n in model.graph if FLOAT in dtypes_of(n) and n.op_type != "Cast"}
    if not any(HALF in dtypes_of(node) for node in model.graph):
        return set()
    is_main = set(model.graph).__contains__
    retype(
        model,
        lambda n: (
            FLOAT
            if is_main(n) and HALF in dtypes_of(n) and not any(subgraphs(n)) and not n.domain
            else None
        ),
    )
    _drop_idle_casts(model)
    return given


def _without_pairs(model: ir.Model) -> None:
    """Read a float16 value itself, where it was cast up only to be cast down again."""
    for node in model.graph:
        source = node.inputs[0].producer() if node.op_type == "Cast" and node.inputs[0] else None
        if (
            source
            and source.op_type == "Cast"
            and float_dtype(source.inputs[0]) == HALF
            and float_dtype(source.outputs[0])
        ):
            node.replace_input_with(0, source.inputs[0])
    _drop_idle_casts(model)
    for node in reversed(model.graph):
        if node.op_type == "Cast" and not (
            node.outputs[0].uses() or node.outputs[0].is_graph_output()
        ):
            model.graph.remove(node, safe=True)


def _narrowed(model: ir.Model, nodes: Collection[ir.Node]) -> ir.Model:
    copy, names, target = model.clone(), {node.name for node in nodes}, get_target("onnxruntime")
    chosen = {node for node in copy.graph if node.name in names}
    retype(copy, lambda node: HALF if node in chosen else None)
    _without_pairs(copy)

    def has_a_new_fault(node: ir.Node) -> bool:
        return node in chosen and bool(
            target.symptoms(node.op_type, HALF) - target.symptoms(node.op_type, FLOAT)
        )

    GuardPass(target, lambda node: False if has_a_new_fault(node) else None)(copy)
    for value in list(copy.graph.initializers.values()):
        # A weight that is left in one dtype keeps its name.
        name = str(value.name).removesuffix(f"_{HALF.short_name()}")
        if name in model.graph.initializers and name not in copy.graph.initializers:
            value.name = name
    return copy


def _work(node: ir.Node, seen: Mapping[str, Summary]) -> float:
    """The multiplications of a product."""
    values = (*node.inputs[:2], node.outputs[0])
    if node.op_type not in PRODUCTS or not all(v is not None and v.name in seen for v in values):
        return 0
    a, b, result = (seen[str(each.name)].shape for each in values if each is not None)
    if node.op_type.startswith("Conv"):
        return math.prod(result if node.op_type == "Conv" else a) * math.prod(b[1:])
    return math.prod(result) * a[-1 - node.attributes.get_int("transA", 0)]


class _Search:
    """Widens the plan until the model is as good as float32 on the calibration inputs."""

    def __init__(
        self, model: ir.Model, plan: Plan, feeds: list[Feeds], progress: Callable[[str], None]
    ) -> None:
        self._model, self._plan, self._feeds, self._progress = model, plan, feeds, progress
        self._expected = parts.outputs_of(model, feeds, Strict())

    def narrow_nodes(self) -> list[ir.Node]:
        kept = self._plan.settled()
        return [node for node in self._plan.nodes if node not in kept]

    def damage(self, nodes: Collection[ir.Node]) -> Damage:
        self._progress(f"verifying with {counted(len(nodes), 'node')} in float16")
        actual = parts.outputs_of(_narrowed(self._model, nodes), self._feeds, Strict())
        found = list(map(damage, actual, self._expected))
        worst = max(found, key=lambda each: (each.level, each.error))
        return dataclasses.replace(worst, cosine=min(each.cosine for each in found))

    def _widen_the_worst_step(self, seen: Damage) -> None:
        nodes = self.narrow_nodes()

        def is_half_as_bad(last: int) -> bool:
            found = self.damage(nodes[: last + 1])
            return (
                found.level >= seen.level
                if seen.level >= Level.GROSS
                else found.error >= seen.error / 2
            )

        guilty = nodes[bisect.bisect_left(range(len(nodes) - 1), True, key=is_half_as_bad)]
        self._plan.keep([guilty], _ROUNDING)
        for value in filter(float_dtype, guilty.outputs):
            self._plan.keep_value(value, _ROUNDING)

    def run(self) -> Damage:
        for number in range(_ROUNDS + 1):
            seen, nodes = self.damage(self.narrow_nodes()), self.narrow_nodes()
            if seen.level < Level.GROSS and seen.error <= tolerances.CONVERSION_ERROR:
                return seen
            if not nodes or number == _ROUNDS:
                break
            self._widen_the_worst_step(seen)
        raise ValueError(
            "The model can't be converted: even with its worst steps in float32, it fails on the "
            f"calibration inputs, with a lowest cosine of {seen.cosine:.5f}."
        )


def convert(
    model: ir.Model, inputs: Mapping[str, Any], progress: Callable[[str], None]
) -> Conversion:
    """`to_float16()`, with labelled inputs and an account of what it did."""
    model = flattened(model)
    if not (feeds := feeding.fitted(inputs, model)):
        raise ValueError("Converting needs at least one input, to see how large the values get.")
    feeding.refuse_nan(feeds)
    if model.ir_version < 4:
        # These had to be inputs, and can't be overridden.
        model.graph.inputs[:] = feeding.required(model).values()
        model.ir_version = 4
    as_given = _in_float32(model)

    calibration = list(feeds.values())
    seen = summarize(
        model, calibration, Strict(), lambda done: progress(f"calibrating, {done:.0%}")
    )
    plan = Plan(model, seen)
    plan.keep((node for node in plan.nodes if node.name in as_given), _AS_GIVEN)
    search = _Search(model, plan, calibration, progress)
    result, nodes = search.run(), search.narrow_nodes()

    total = sum(_work(node, seen) for node in plan.nodes)
    share = sum(_work(node, seen) for node in nodes) / total if total else 1.0
    reasons = plan.settled()
    kept = [
        (node.op_type, str(node.name), reasons[node])
        for node in plan.nodes
        if node in reasons and node.op_type not in planning.MOVING
    ]
    return Conversion(_narrowed(model, nodes), kept, result.cosine, share)


def to_float16(onnx_model: _Model, inputs: Iterable[Mapping[str, np.ndarray]]) -> _Model:
    """Return a float16 copy of a model, in which only what has to stays in float32.

    The inputs and outputs keep their types. In a model that is float16 already, the nodes that need
    it are widened. What stayed, and why, is logged at the level INFO. It needs no torch.

    Args:
        onnx_model: A `ModelProto` or an `ir.Model`. The result is of the same type.
        inputs: For calibration, a dict of arrays for each of a few typical runs.

    Raises:
        ValueError: For inputs that don't fit or hold a NaN, and if no conversion passes on them.
    """
    if not isinstance(onnx_model, onnx.ModelProto | ir.Model):
        kind = type(onnx_model).__name__
        raise TypeError(f"to_float16 takes a ModelProto or an ir.Model, not {kind}.")
    done = convert(loading.as_ir(onnx_model), feeding.labelled(inputs), lambda _: None)
    _logger.info("%s", "\n".join(done.lines()))
    result: Any = done.model if isinstance(onnx_model, ir.Model) else ir.to_proto(done.model)
    return result
