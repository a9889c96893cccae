"""`to_float16()`."""

from __future__ import annotations

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.comparing import feeding
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.noise import seeded
from onnxscript_nanfix.comparing.report import counted, listed
from onnxscript_nanfix.comparing.summaries import summarize
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.float16.narrowing import in_float32, narrowed
from onnxscript_nanfix.float16.planning import Plan
from onnxscript_nanfix.float16.verifying import Search
from onnxscript_nanfix.graphs.typing import MOVING, flattened
from onnxscript_nanfix.runtimes.strict import Strict

_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
_AS_GIVEN = "the file had it so"
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Conversion:
    model: ir.Model
    # The operator, the name and the reason of each node that stayed in float32.
    kept: list[tuple[str, str, str]]
    # Under "strict", on the calibration inputs.
    cosine: float
    # Of the multiplications in matrix products and convolutions, if there are any.
    share: float | None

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
            *(
                []
                if self.share is None
                else [f"{self.share:.0%} of the matrix work is in float16."]
            ),
            f'Verified under "strict": the lowest cosine of a row is {self.cosine:.5f}.',
        ]


def convert(
    model: ir.Model,
    inputs: Mapping[str, Any],
    tolerance: Tolerance,
    progress: Callable[[str], None],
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
    as_given = in_float32(model)

    calibration = list(feeds.values())
    seen = summarize(
        seeded(model), calibration, Strict(), lambda done: progress(f"calibrating, {done:.0%}")
    )
    plan = Plan(model, seen)
    plan.keep((node for node in plan.nodes if node.name in as_given), _AS_GIVEN)
    search = Search(model, plan, seen, calibration, tolerance, progress)
    result, nodes = search.run(), search.narrow_nodes()

    share = search.share(nodes) if any(search.work.values()) else None
    reasons = plan.settled()
    kept = [
        (node.op_type, str(node.name), reasons[node])
        for node in plan.nodes
        if node in reasons and node.op_type not in MOVING
    ]
    return Conversion(narrowed(model, nodes), kept, result.cosine, share)


def to_float16(
    onnx_model: _Model,
    inputs: Iterable[Mapping[str, np.ndarray]],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> _Model:
    """Return a float16 copy of a model, in which only what has to stays in float32.

    The inputs and outputs keep their types. In a model that is float16 already, the nodes that need
    it are widened. What stayed, and why, is logged at the level INFO. It needs no torch.

    Args:
        onnx_model: A `ModelProto` or an `ir.Model`. The result is of the same type.
        inputs: For calibration, a dict of arrays for each of a few typical runs.
        rtol: With `atol`, your own test of the outputs, as for `check()`.
        atol: The absolute tolerance.

    Raises:
        ValueError: For inputs that don't fit, hold a NaN or leave nothing to compare, and if no
            conversion passes on them.
    """
    if not isinstance(onnx_model, onnx.ModelProto | ir.Model):
        kind = type(onnx_model).__name__
        raise TypeError(f"to_float16 takes a ModelProto or an ir.Model, not {kind}.")
    model, tolerance = loading.as_ir(onnx_model), Tolerance(rtol, atol)
    done = convert(model, feeding.labelled(inputs), tolerance, lambda _: None)
    _logger.info("%s", "\n".join(done.lines()))
    result: Any = done.model if isinstance(onnx_model, ir.Model) else ir.to_proto(done.model)
    return result
