"""Find the call of `repair()` that mends a fault, by trying."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix import repairing, targets
from onnxscript_nanfix.comparing import pairing
from onnxscript_nanfix.comparing.comparer import Tolerance, distance
from onnxscript_nanfix.comparing.placing import Fault
from onnxscript_nanfix.comparing.sides import Side, tolerance_for
from onnxscript_nanfix.files import protos, readable
from onnxscript_nanfix.graphs.typing import flattened, reads
from onnxscript_nanfix.guards._declaration import WITNESSES
from onnxscript_nanfix.measuring.measurement import run_measurement, shows_symptoms
from onnxscript_nanfix.runtimes import Runtime, registry
from onnxscript_nanfix.targets import Target, get_target


def _targets(runtime: Runtime, op_types: set[str]) -> Iterator[tuple[list[str], Target]]:
    """Each with the argument that a user would write for it, the cheapest first."""
    own = registry.name_of(runtime)
    if own in (targets.DEFAULT, "strict"):
        yield [], get_target(targets.DEFAULT)
        return
    if own in targets.SHIPPED:
        yield [f'target="{own}"'], get_target(own)
    else:
        yield [], get_target(targets.DEFAULT)
    yield ['target="portable"'], get_target("portable")
    with contextlib.suppress(ValueError):
        if shows_symptoms(runtime, op_types):
            yield ["target=measure(runtime)"], run_measurement(runtime, only=op_types)


def _repaired(side: Side, fault: Fault, target: Target, *, exact: bool) -> list[np.ndarray] | None:
    """The outputs after a repair, if that replaces a guilty node and the runtime takes it."""
    settings = repairing.Settings(target, exact, False, protos.data_folder(side.model))
    names = {node.name for node in fault.nodes}
    with contextlib.suppress(Exception):
        proto = readable.to_proto(side.model)
        entries, _ = repairing.repair_in_place(proto, settings)
        if any(each.node in names and each.reason is None for each in entries):
            model = flattened(readable.from_proto(proto, str(settings.folder)))
            return dataclasses.replace(side, model=model).outputs()
    return None


def _alone(fault: Fault) -> Side:
    """The guilty nodes on their operands."""
    side, nodes = fault.candidate, pairing.segment(fault.value, fault.pairs)
    read = dict.fromkeys(v for node in nodes for v in reads(node) if v.producer() not in nodes)
    given = [v for v in read if v.name in side.trace or v.name in side.feeds]
    graph = ir.convenience.extract(side.model.graph, inputs=given, outputs=[fault.value])
    feeds = {str(value.name): side.known(value) for value in given}
    for value in graph.inputs:
        value.shape = ir.Shape(np.shape(feeds[str(value.name)]))
    return Side(ir.Model(graph, ir_version=side.model.ir_version), side.runtime, feeds)


def repair_for(
    fault: Fault, candidate: Side, is_mended: Callable[[list[np.ndarray]], bool]
) -> str | None:
    """For a node's own error. Each target is tried on the guilty nodes first, which is quick."""
    op_types = {node.op_type for node in fault.nodes}
    if fault.right is None or op_types.isdisjoint(WITNESSES):
        return None
    alone, tolerance = _alone(fault), tolerance_for(Tolerance(), fault.candidate.model)
    for arguments, target in _targets(candidate.runtime, op_types):
        outputs = _repaired(alone, fault, target, exact=True)
        if outputs is None or distance(outputs[0], fault.right, tolerance) > 1:
            continue
        for exact in (False, True):
            outputs = _repaired(candidate, fault, target, exact=exact)
            if outputs is not None and is_mended(outputs):
                return f"repair({', '.join(arguments + ['exact=True'] * exact)})"
    return None
