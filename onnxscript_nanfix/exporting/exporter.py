"""`export()`: its stages, in order."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common

from onnxscript_nanfix import _upstream, ops
from onnxscript_nanfix.branching.exploring import Exploration, Explorer
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.capture import (
    arguments,
    caches,
    capturing,
    devices,
    eager,
    failures,
    given,
    hints,
    patches,
    programs,
    torchlib,
    translating,
    vision,
)
from onnxscript_nanfix.capture.complex_nodes import ComplexCall
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.capture.patching import LOCK, patched
from onnxscript_nanfix.exporting import advice, agreement, choice, predicates, refusals
from onnxscript_nanfix.exporting.lowering import Lowered, Lowering
from onnxscript_nanfix.exporting.program import Form, Program, open_weight_names
from onnxscript_nanfix.exporting.progress import Progress
from onnxscript_nanfix.files import saving
from onnxscript_nanfix.formulas.attention.problem import FIRST_OPSET
from onnxscript_nanfix.formulas.marking import MarkingTracer
from onnxscript_nanfix.ops import _binding, complex_numbers
from onnxscript_nanfix.passes.attention.forms import ChooseFormsPass
from onnxscript_nanfix.passes.attention.projections import MergeProjectionsPass
from onnxscript_nanfix.passes.attention.rotations import rotating_pass
from onnxscript_nanfix.passes.attention.sinking import SinkRowFactorsPass
from onnxscript_nanfix.passes.dtypes import MendDtypesPass, MendSplitsPass
from onnxscript_nanfix.passes.guard import GuardPass, warn_of_faults_left
from onnxscript_nanfix.passes.last_axis import CountFromEndPass
from onnxscript_nanfix.passes.naming import NamePass, UniqueNamesPass, check_names
from onnxscript_nanfix.passes.open_weights import OpenWeights
from onnxscript_nanfix.passes.optimizer import FoldAfterPass, OptimizeAfterPass, OptimizePass
from onnxscript_nanfix.passes.ranges import ASSUME_FINITE, Ranges
from onnxscript_nanfix.passes.shields import ShieldPass
from onnxscript_nanfix.passes.shortening import ShortenPass
from onnxscript_nanfix.passes.state import CarryStatePass
from onnxscript_nanfix.passes.visible_shapes import RestateShapesPass
from onnxscript_nanfix.targets import DEFAULT, Target, TargetLike, get_target, kernels


@dataclasses.dataclass(frozen=True)
class _Settings:
    target: Target
    # Says of a node whether the exact cures apply, or with None that it is to stay bare.
    exactness: Callable[[ir.Node], bool | None]
    assume_finite: bool
    translator: translating.Translator
    # Whether the translator's opset is our choice, and not the user's or torch's.
    has_chosen_opset: bool


@dataclasses.dataclass(frozen=True)
class _Naming:
    """Names are given after the optimizer. It takes two axes with one name for equal, and until
    then two outputs may be one value, or an input."""

    # By the position of an input, and of an output.
    values: list[dict[int, str]]
    axes: Any


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    f: str | os.PathLike[str] | BinaryIO | None = None,
    *,
    target: TargetLike = "onnxruntime",
    exact: bool = False,
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    assume_finite: bool = False,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export` with the translation table and an optimizer that keeps values.

    `target`, `exact`, `only` and `exclude` are those of `translation_table()`. `assume_finite` is
    your word that float inputs are finite and that nothing overflows: only what the graph makes
    itself is then guarded, and the file records it. For a GPU, pass `target="cuda"`: unless you
    give an `opset_version`, that picks one with an Attention node.

    All other arguments and the result are those of `torch.onnx.export`. Entries of your own
    `custom_translation_table` win over ours. If the export fails, an existing file `f` and its data
    file stay as they were.
    """
    if not options.pop("dynamo", True):
        raise ValueError(
            "dynamo=False selects the TorchScript exporter, which takes no translation table. "
            f"Use dynamo=True, the default, or take {failures.OLD_ROUTE}."
        )
    inspect.signature(torch.onnx.export).bind(model, **options)
    runtime, excluded = get_target(target), choice.fix_names(exclude, "exclude")
    entries = choice.choose(runtime, exact, only, excluded)
    own_table = options.pop("custom_translation_table", None) or {}
    opset = options.pop("opset_version", None)
    chooses_opset = opset is None and runtime.is_cuda
    settings = _Settings(
        runtime,
        _exactness(entries, excluded, exact if only is None else None),
        assume_finite,
        _translator(entries, own_table, runtime, exact, FIRST_OPSET if chooses_opset else opset),
        chooses_opset,
    )
    if isinstance(f, str | os.PathLike):
        saving.check_destination(Path(f))
    storage = {
        "include_initializers": options.get("export_params", True),
        "keep_initializers_as_inputs": options.get("keep_initializers_as_inputs", False),
    }
    form = Form(options.pop("optimize", True), Form.opens_weights(**storage))

    program = _on_the_cpu_if_possible(model, args, options, settings, form)

    if isinstance(f, str | os.PathLike):
        program.save(f, **storage, external_data=options.get("external_data", True))
    elif f is not None:
        onnx.save(program.model_proto, f)
    return program


def _on_the_cpu_if_possible(
    model: Any, args: Any, options: dict[str, Any], settings: _Settings, form: Form
) -> Program:
    caches.register(model)
    if moved := devices.on_the_cpu(model, (args, options.get("kwargs"))):
        copy, (own_args, kwargs) = moved
        # Its code may name the device. Any other error comes again below.
        with contextlib.suppress(Exception):
            return _exported(copy, own_args, options | {"kwargs": kwargs}, settings, form)
    return _exported(model, args, options, settings, form)


def _exported(
    model: Any, args: Any, options: dict[str, Any], settings: _Settings, form: Form
) -> Program:
    dynamic_axes, is_module = options.get("dynamic_axes"), isinstance(model, torch.nn.Module)
    if is_module and model.training:
        warnings.warn(
            "The model is in training mode. Call model.eval() unless you mean it.", stacklevel=4
        )
    progress = Progress(options.get("verbose"))
    with refusals.naming_the_cause(model), patched(patches.for_speed()):
        call, options = arguments.arranged(model, args, options)
        shapes = options.pop("dynamic_shapes", None)
        names = [list(options.pop(key, None) or ()) for key in ("input_names", "output_names")]
        check_names(*names)
        for converts in (True, False):
            with (
                vision.with_scales_of_the_example(model, call),
                eager.preserving(model if is_module else None),
            ):
                found = _explored(
                    model, call, shapes, options, settings.translator, progress, converts=converts
                )
            if is_module:
                translating.give_example(found.decomposed[found.first], call)
            naming = _Naming(_names(found, *names), found.space.specs if is_module else shapes)
            progress("Translating")
            try:
                lowered = _lowered(
                    found, settings, options, trusts_weights=not form.has_open_weights
                )
                break
            except translating.Untranslatable:
                # What becomes an attribute, such as a slope or an epsilon, can't stay open.
                is_open = found.first.is_strict or capturing.opens_numbers(found.first.converted)
                if not (converts and is_module and is_open):
                    raise
        progress("Optimizing")
        has_wide_scores = _finish(lowered, naming, settings, form)
    # An export in another thread may have switched warnings off while it explores.
    with LOCK:
        advice.warn(found, lowered)
        if has_wide_scores and settings.target.name == DEFAULT:
            advice.warn_of_wide_scores()
        if dynamic_axes and is_module:
            own = [*call.names(model), *call.by_name(model)]
            advice.warn_of_unknown_names(dynamic_axes, lowered.program.model, own)
    rebuild = functools.partial(_build_again, found, naming, settings)
    return Program(lowered.program, form, rebuild, found.space.specs)


def _explored(
    model: Any,
    call: Call,
    dynamic_shapes: Any,
    options: Mapping[str, Any],
    translator: translating.Translator,
    progress: Progress,
    *,
    converts: bool,
) -> Exploration:
    def decompose(capture: capturing.Capture) -> translating.Decomposed:
        try:
            return translator.decompose(capture)
        except _upstream.UnsupportedVersionError:
            raise
        except Exception as error:
            own = options if capture is first else {}
            raise failures.as_the_exporters(error, own, is_captured=True) from error

    def explore(module: torch.nn.Module | None, space: Space) -> Exploration:
        told = functools.partial(progress.of_a_branch, space)
        return Explorer(
            module, first, space, choices, decompose, predicates.writable, told
        ).explore()

    if isinstance(model, torch.export.ExportedProgram):
        (first, promised), choices = given.as_capture(model), capturing.Choices({})
        return explore(None, Space(first, first.call.names(model), {}, promised))
    try:
        specs = call.axis_specs(model, dynamic_shapes)
        hints.require_kept(specs, call)
        choices = capturing.Choices(
            specs, translates_squeeze=translator.translates_squeeze, converts=converts
        )
        first = capturing.capture(model, call, choices)
    except _upstream.UnsupportedVersionError:
        raise
    except Exception as error:
        cause = error.error if isinstance(error, capturing.Stopped) else error
        raise failures.as_the_exporters(cause, options, is_captured=False) from cause
    try:
        agreement.require(model, first)
    except (agreement.Disagreement, agreement.WrongAssumption):
        if not capturing.opens_numbers(first.converted):
            raise
        return _explored(model, call, dynamic_shapes, options, translator, progress, converts=False)
    return explore(model, Space(first, call.names(model), specs))


def _lowered(
    found: Exploration, settings: _Settings, options: Mapping[str, Any], *, trusts_weights: bool
) -> Lowered:
    """An opset of our choice gives way to torch's if an operator would lose its kernel there."""
    translator = settings.translator
    lowered = Lowering(found, translator, options, trusts_weights=trusts_weights).lower()
    model = lowered.program.model
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    used = {node.op_type for graph in graphs for node in graph.all_nodes()}
    if not settings.has_chosen_opset or used.isdisjoint(kernels.LOST_WITH_OPSET_22):
        return lowered
    translator = dataclasses.replace(translator, opset=None)
    return Lowering(found, translator, options, trusts_weights=trusts_weights).lower()


def _finish(lowered: Lowered, naming: _Naming, settings: _Settings, form: Form) -> bool:
    """The translations trust the specification, and the guards come after the optimizer.

    Gives whether a 16-bit attention holds its scores in float32.
    """
    program = lowered.program
    target = settings.target
    carried = CarryStatePass(program.model, lowered.state, with_defaults=target.takes_defaults)
    weights = OpenWeights([*dict.fromkeys([*open_weight_names(program, form), *carried.buffers])])
    ranges = functools.partial(Ranges, assume_finite=settings.assume_finite, stored=weights.stored)
    guards = GuardPass(target, settings.exactness, ranges)
    # ONNX's reference implementation, which folds constants, has faults of its own.
    optimizer = OptimizePass(unfolded=guards.would_replace)
    attention = ChooseFormsPass(target, ranges)
    for_a_gpu = [rotating_pass(), MergeProjectionsPass()] if target.is_cuda else []
    optimized = [
        ShortenPass(ranges),
        CountFromEndPass(),
        optimizer,
        OptimizeAfterPass(ir.passes.Sequential(attention, *for_a_gpu), optimizer),
        FoldAfterPass(SinkRowFactorsPass(), guards),
    ]
    ir.passes.Sequential(
        weights.hiding(),
        common.InlinePass(),
        MendDtypesPass(target),
        *(optimized if form.is_optimized else [attention, common.RemoveUnusedNodesPass(), guards]),
        lowered.checks,
        MendDtypesPass(target),
        MendSplitsPass(target),
        ShieldPass(target),
        *([RestateShapesPass()] if target.name == DEFAULT else []),
        common.NameFixPass(),
        UniqueNamesPass(),
        weights.restoring(drops_unused=form.is_optimized, stands_alone=form.has_open_weights),
        NamePass(*naming.values),
    )(program.model)
    translating.name_axes(program, naming.axes)
    carried(program.model)
    if settings.assume_finite:
        program.model.metadata_props[ASSUME_FINITE] = "true"
    warn_of_faults_left(guards.entries, "export", stacklevel=6)
    refusals.validate(program.model)
    return attention.has_wide_scores


def _names(found: Exploration, *given: Sequence[str]) -> list[dict[int, str]]:
    """Of the inputs and the outputs. The user's go before a cache's own."""
    taken = {name for names in given for name in names}
    pairs = zip(programs.default_names(found.decomposed[found.first].program), given, strict=True)
    return [
        {n: name for n, name in own.items() if name not in taken} | dict(enumerate(names))
        for own, names in pairs
    ]


def _build_again(
    found: Exploration,
    naming: _Naming,
    settings: _Settings,
    form: Form,
    weights: dict[str, torch.Tensor],
) -> ir.Model:
    trusts_weights, options = not (form.has_open_weights or weights), {"verbose": False}
    lowered = _lowered(found, settings, options, trusts_weights=trusts_weights)
    lowered.program.apply_weights(weights)
    _finish(lowered, naming, settings, form)
    return lowered.program.model


def _translator(
    entries: list[choice.Entry],
    own_table: Mapping[Any, Any],
    target: Target,
    exact: bool,
    opset: int | None,
) -> translating.Translator:
    def bind(name: str, translation: Callable[..., Any], is_exact: bool) -> Callable[..., Any]:
        tracer = functools.partial(
            MarkingTracer, exact=is_exact, name=target.name, is_for_cuda=target.is_cuda
        )
        return _binding.bind(name, translation, tracer)

    def translate_complex(call: ComplexCall) -> Any:
        found = complex_numbers.translation(call) if with_complex else None
        return found and bind(_binding.ANY_COMPLEX, found, exact)

    with_complex = any(each.name == "aten::complex" for each in entries)
    table = {each.overload: bind(each.name, each.translation, each.exact) for each in entries}
    ours = table.keys() - own_table
    return translating.Translator(table | dict(own_table), opset, ours, translate_complex)


def _exactness(
    entries: list[choice.Entry], excluded: set[str], otherwise: bool | None
) -> Callable[[ir.Node], bool | None]:
    """How the guard pass treats a node goes by the overload that it came from."""
    declined = (name for fix in ops.fixes() if fix.name in excluded for name in fix.overloads)
    policy: dict[str, bool | None] = {str(torchlib.resolve_overload(n)): None for n in declined}
    policy |= {str(each.overload): each.exact for each in entries}
    return lambda node: policy.get((_upstream.recorded_fx_node(node) or ("", ""))[1], otherwise)
