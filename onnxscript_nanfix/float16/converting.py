"""`to_float16()`."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import onnx_ir as ir

from onnxscript_nanfix.comparing import adapting, feeding, surveying
from onnxscript_nanfix.comparing.adapting import Input
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.noise import seeded
from onnxscript_nanfix.comparing.report import counted, listed
from onnxscript_nanfix.files import loading, readable
from onnxscript_nanfix.files.loading import AnyModel
from onnxscript_nanfix.float16 import masks, searching
from onnxscript_nanfix.float16.loading import failure, make_loadable
from onnxscript_nanfix.float16.narrowing import in_float32
from onnxscript_nanfix.float16.planning import FLOAT, HALF, Plan
from onnxscript_nanfix.float16.verifying import Verifier
from onnxscript_nanfix.graphs.typing import MOVING, dtypes_of, flattened, has_halves, subgraphs
from onnxscript_nanfix.runtimes import Feeds
from onnxscript_nanfix.runtimes.strict import Strict

IO_TYPES = ("keep", "float16")
_AS_GIVEN, _ASKED = "the file had it so", "you asked for it"
_NOTHING = "Nothing was converted."
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Settings:
    tolerance: Tolerance
    keep: Sequence[str] = ()
    io_types: str = "keep"

    def __post_init__(self) -> None:
        if self.io_types not in IO_TYPES:
            raise ValueError(f'io_types must be "keep" or "float16", not {self.io_types!r}.')


@dataclasses.dataclass(frozen=True)
class Conversion:
    model: ir.Model
    # The operator, the name and the reason of each node that stayed in float32.
    kept: list[tuple[str, str, str]]
    # Under "strict", on the calibration inputs.
    cosine: float
    # Of the multiplications in matrix products and convolutions, if there are any.
    share: float | None
    notes: list[str]
    # What was asked for and not done.
    shortfalls: list[str]
    # An input on which the plain runtime runs the result, if it has kernels for it.
    example: Feeds | None

    @property
    def is_idle(self) -> bool:
        return _NOTHING in self.shortfalls

    def reasons(self) -> list[str]:
        by_reason = collections.defaultdict(list)
        for op_type, name, reason in self.kept:
            by_reason[reason].append(f"{op_type} {name!r}")
        return [
            f"Kept {counted(len(n), 'node')} in float32, since {why}: {listed(n)}."
            for why, n in by_reason.items()
        ]

    def lines(self) -> list[str]:
        if self.is_idle:
            return [*self.reasons(), *self.notes, *self.shortfalls]
        lines = [*(self.reasons() or ["No node had to stay in float32."]), *self.notes]
        if self.share is not None:
            lines.append(f"{self.share:.0%} of the matrix work is in float16.")
        verified = f'Verified under "strict": the lowest cosine of a row is {self.cosine:.5f}.'
        return [*lines, *self.shortfalls, verified]


def _asked_for(model: ir.Model, patterns: Sequence[str]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for pattern in patterns:
        nodes = list(model.graph.all_nodes())
        matching = [node for node in nodes if pattern in (node.name, node.op_type)]
        matching = matching or [n for n in nodes if fnmatch.fnmatchcase(n.name or "", pattern)]
        if not matching:
            raise ValueError(f"There is no node to keep whose name or operator is {pattern!r}.")
        inner = (n for node in matching for graph in subgraphs(node) for n in graph.all_nodes())
        found.update(matching, inner)
    return found


def _prepared(model: ir.Model) -> ir.Model:
    if model.ir_version < 4:
        # These had to be inputs, and can't be overridden.
        model.graph.inputs[:] = feeding.required(model).values()
        model.ir_version = 4
    surveying.name_apart(model)
    return model


def convert(
    model: ir.Model, inputs: Mapping[str, Any], settings: Settings, progress: Callable[[str], None]
) -> Conversion:
    """`to_float16()`, with labelled inputs and an account of what it did."""
    given, model = model, flattened(model)
    asked, adapter = _asked_for(model, settings.keep), adapting.Adapter(model)
    if not (feeds := adapter.fitted(inputs)):
        raise ValueError("Converting needs at least one input, to see how large the values get.")
    feeding.refuse_nan(feeds)
    nodes = list(_prepared(model).graph.all_nodes())
    halves = {node.name for node in nodes if dtypes_of(node) == {HALF}}
    was_narrow = has_halves(model)
    as_given = {n for n in nodes if was_narrow and FLOAT in dtypes_of(n) and n.op_type != "Cast"}
    was_float16 = any(HALF in dtypes_of(node) for node in nodes)
    if was_narrow:
        in_float32(model)

    calibration, reference = list(feeds.values()), seeded(model)
    with feeding.explaining_failures(reference, feeds, Strict()):
        seen, reached = surveying.summarize(
            reference, calibration, Strict(), lambda done: progress(f"calibrating, {done:.0%}")
        )
    # The outputs that are expected are those of the model as it was.
    reference = reference.clone()
    masks.cap_scores(model, seen)
    plan = Plan(model, seen, reached, halves)
    plan.keep(asked, _ASKED)
    plan.keep(as_given, _AS_GIVEN)
    verifier = Verifier(model, reference, plan, calibration, settings.tolerance, progress)
    shortfalls = []
    if settings.io_types == "float16" and (wide := verifier.narrow_the_ends()):
        shortfalls.append(f"These inputs and outputs need float32, and keep it: {listed(wide)}.")
    result = searching.widen(plan, verifier, with_a_margin=settings.tolerance.is_default)
    progress("running it on ONNX Runtime")
    is_loadable = make_loadable(plan, verifier.narrowed, calibration[0])
    narrow, reasons = plan.narrow_nodes(), plan.settled()
    converted = verifier.narrowed(narrow)

    notes = [*adapter.notes, *verifier.streams.notes()]
    if unreached := surveying.unreached(model.graph, reached):
        notes.append(f"Left as it is, since no input was seen to reach it: {listed(unreached)}.")
    if not (was_float16 or any(HALF in dtypes_of(n) for n in converted.graph.all_nodes())):
        shortfalls.append(_NOTHING)
    kept = [
        (node.op_type, str(node.name), reasons[node])
        for node in plan.nodes
        if node in reasons and node.op_type not in MOVING
    ]
    share = plan.share(narrow) if any(plan.work.values()) else None
    example = calibration[0]
    if not (is_loadable or failure(given, calibration[0])):
        raise ValueError(f"ONNX Runtime can't run the result: {failure(converted, example)}")
    return Conversion(
        converted, kept, result.cosine, share, notes, shortfalls, example if is_loadable else None
    )


def to_float16(
    onnx_model: AnyModel,
    inputs: Iterable[Input] | Input,
    *,
    keep: Iterable[str] = (),
    io_types: Literal["keep", "float16"] = "keep",
    rtol: float | None = None,
    atol: float | None = None,
) -> Any:
    """Return a float16 copy of a model, in which only what has to stays in float32.

    In a model that is float16 already, the nodes that need it are widened. What stayed, and why, is
    logged at the level INFO. It warns if nothing could be converted. It needs no torch.

    Args:
        onnx_model: A `ModelProto`, an `ir.Model` or a path. An `ir.Model` gives an `ir.Model`, and
            the others a `ModelProto` with its weights inside.
        inputs: For calibration, a dict of arrays or a path for each of a few typical runs.
        keep: Nodes that must stay float32, by name, by operator, or by a pattern such as "/head/*".
        io_types: With "float16", the float32 inputs and outputs become float16 too.
        rtol: With `atol`, your own test of the outputs, as for `check()`.
        atol: The absolute tolerance.

    Raises:
        ValueError: For inputs that don't fit, hold a NaN or leave nothing to compare, and if no
            conversion passes on them.
    """
    patterns = [keep] if isinstance(keep, str) else list(keep)
    settings = Settings(Tolerance(rtol, atol), patterns, io_types)
    done = convert(loading.as_ir(onnx_model), adapting.labelled(inputs), settings, lambda _: None)
    _logger.info("%s", "\n".join(done.lines()))
    if done.shortfalls:
        warnings.warn(" ".join([*done.shortfalls, *done.reasons() * done.is_idle]), stacklevel=2)
    return done.model if isinstance(onnx_model, ir.Model) else readable.with_weights(done.model)
