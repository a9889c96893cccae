"""`translation_table()` and `export()`."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix import _upstream, ops
from onnxscript_nanfix.files import saving
from onnxscript_nanfix.ops import _binding, _declaration, complex_numbers
from onnxscript_nanfix.passes import (
    dtypes,
    guard,
    optimizer,
    output_dtypes,
    shields,
    shortening,
    sinking,
)
from onnxscript_nanfix.passes.ranges import ASSUME_FINITE, Ranges, Stored
from onnxscript_nanfix.targets import DEFAULT, Target, TargetLike, get_target

if TYPE_CHECKING:
    import torch


_Names = str | Iterable[str] | None
# By overload: its translation, and whether that is to be exact.
_Choice = dict[str, tuple[Callable[..., Any] | None, bool]]


def _fix_names(names: str | Iterable[str], argument: str) -> set[str]:
    given = [names] if isinstance(names, str) else list(names)
    valid = [fix.name for fix in ops.fixes()]
    if unknown := [name for name in given if name not in valid]:
        raise ValueError(
            f"Unknown fix {', '.join(map(repr, unknown))} in {argument}=. "
            f"Valid fixes: {', '.join(valid)}."
        )
    return set(given)


def _choose(target: Target, exact: bool, only: _Names, exclude: _Names) -> _Choice:
    fixes = sorted(ops.fixes(), key=lambda fix: (fix.exact, fix.target is not None))
    if only is None:
        is_other = target != get_target(DEFAULT)
        names = {f.name for f in fixes if (exact or not f.exact) and (is_other or not f.target)}
    else:
        names = _fix_names(only, "only")
    names -= _fix_names(exclude or (), "exclude")
    # An overload that has an exact fix is exact only through it.
    upgradable = {overload for fix in fixes if fix.exact for overload in fix.overloads}
    choice: _Choice = {}
    for fix in (fix for fix in fixes if fix.name in names):
        for overload, translation in _declaration.translations(fix).items():
            if _upstream.resolve_overload(overload) is not None:
                # Retracing keeps a translation of ours, where an earlier fix has one.
                translation = translation or choice.get(overload, (None,))[0]
                choice[overload] = translation, fix.exact or (exact and overload not in upgradable)
    return choice


def _table(target: Target, choice: _Choice) -> dict[Callable[..., Any], Callable[..., Any]]:
    _upstream.check_exporter()
    return {
        _upstream.resolve_overload(name): _binding.bind(name, function, target=target, exact=exact)
        for name, (function, exact) in choice.items()
    }


def _exactness(
    choice: _Choice, declined: Iterable[str], otherwise: bool | None
) -> Callable[[ir.Node], bool | None]:
    """How the guard pass treats a node, which goes by the overload that it came from."""
    overloads = dict.fromkeys(declined) | {name: exact for name, (_, exact) in choice.items()}
    policy = {str(_upstream.resolve_overload(name)): exact for name, exact in overloads.items()}
    return lambda node: policy.get((_upstream.recorded_fx_node(node) or ("", ""))[1], otherwise)


def translation_table(
    *,
    target: TargetLike = "onnxruntime",
    exact: bool = False,
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> dict[Callable[..., Any], Callable[..., Any]]:
    """Build a new table for `torch.onnx.export(..., custom_translation_table=...)`.

    Args:
        target: The runtime whose faults are guarded against: "onnxruntime", "onnxruntime-web",
            "webgpu", "openvino", "tvm", "tract", "portable" for all of them, a `Target` from
            `measure()`, or the path of a saved one.
        exact: Also mend the faults whose cure slows a real model down.
        only: Names of the fixes to use, in place of the default ones. See `fixes()`.
        exclude: Names of fixes to leave out.

    Raises:
        ValueError: For an unknown target or fix.
        ImportError: If the installed torch or onnxscript is not supported.
    """
    runtime = get_target(target)
    return _table(runtime, _choose(runtime, exact, only, exclude))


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
    itself is then guarded, and the file records it.

    All other arguments and the result are those of `torch.onnx.export`. Entries of your own
    `custom_translation_table` win over ours. If the export fails, an existing file `f` and its data
    file stay as they were.
    """
    if not options.pop("dynamo", True):
        raise ValueError(
            "dynamo=False selects the TorchScript exporter, which takes no translation table. "
            "The only valid choice is dynamo=True, the default."
        )
    runtime, excluded = get_target(target), _fix_names(exclude or (), "exclude")
    choice = _choose(runtime, exact, only, excluded)
    declined = (name for fix in ops.fixes() if fix.name in excluded for name in fix.overloads)
    exactness = _exactness(choice, declined, exact if only is None else None)
    # The translations trust the specification, and the guards come after the optimizer.
    table = _table(Target(runtime.name), choice)
    table.update(options.pop("custom_translation_table", None) or {})
    if isinstance(f, str | os.PathLike):
        saving.check_destination(Path(f))

    from onnxscript_nanfix import refusals

    optimize = options.pop("optimize", True)
    # Names are given last, as in torch: until then two outputs may be one value, or an input.
    output_names = options.pop("output_names", None) or ()
    if axes := options.get("dynamic_axes"):
        options["dynamic_axes"] = {name: axes[name] for name in axes if name not in output_names}

    with_complex = "aten::complex" in choice
    with _upstream.postponing_axis_names() as naming:
        program = _translate(model, args, table, options, with_complex=with_complex, exact=exact)
    if options.get("verify"):
        # It left a session of the graph as it was. Releasing runs a slow garbage collection.
        program.release()
    _upstream.fix_specialized_axes(program)
    input_names = _upstream.take_back_input_names(program.model)
    output_dtypes.cast_outputs(program.model.graph, _upstream.lost_output_dtypes(program))
    ranges = _ranges(options, assume_finite=assume_finite)
    guards = guard.GuardPass(runtime, exactness, ranges)
    _finish(program.model, guards, ranges, optimize=optimize)
    if assume_finite:
        program.model.metadata_props[ASSUME_FINITE] = "true"
    guard.warn_of_faults_left(guards.entries, "export")
    for name_axes in naming:
        name_axes()
    _upstream.rename(program.model, input_names, output_names)
    refusals.validate(program.model)

    if isinstance(f, str | os.PathLike):
        _save(program, Path(f), options)
    elif f is not None:
        onnx.save(program.model_proto, f)
    return program


def _translate(
    model: Any, args: Any, table: Any, options: dict[str, Any], *, with_complex: bool, exact: bool
) -> torch.onnx.ONNXProgram:
    import torch

    from onnxscript_nanfix import refusals

    reached: list[Any] = []

    def choose(node: Any, on_reals: Any) -> Any:
        reached[:] = [node]
        found = complex_numbers.translation(node, on_reals) if with_complex else None
        return found and _binding.bind(_binding.ANY_COMPLEX, found, target=Target(""), exact=exact)

    is_dynamic = options.get("dynamic_shapes") is not None or options.get("dynamic_axes")
    is_dynamic = is_dynamic or getattr(model, "range_constraints", None)
    try:
        with (
            _upstream.dispatching(choose),
            _upstream.lenient_promotion(),
            _upstream.dynamic_kernels(dynamic=bool(is_dynamic)),
            _upstream.true_ranks(squeeze=torch.ops.aten.squeeze.dims in table),
        ):
            program = torch.onnx.export(
                model, args, dynamo=True, custom_translation_table=table, optimize=False, **options
            )
    except torch.onnx.OnnxExporterError as error:
        if not reached:
            raise
        raise refusals.of_translation(reached[0], error) from error
    assert program is not None
    return program


def _ranges(options: dict[str, Any], *, assume_finite: bool) -> Callable[[ir.Graph], Ranges]:
    """Weights that the user can override count as inputs."""
    are_open = options.get("keep_initializers_as_inputs") or not options.get("export_params", True)

    def stored(value: ir.Value) -> Stored:
        return value.const_value, bool(are_open) or value.is_graph_input()

    return functools.partial(Ranges, assume_finite=assume_finite, stored=stored)


def _finish(
    model: ir.Model,
    guards: guard.GuardPass,
    ranges: Callable[[ir.Graph], Ranges],
    *,
    optimize: bool,
) -> None:
    common.InlinePass()(model)
    dtypes.mend(model)
    if optimize:
        guards.ranges = ranges(model.graph)
        shortening.shorten(model, guards.ranges)
        # ONNX's reference implementation, which folds constants, has faults of its own.
        optimizer.optimize(model, functools.partial(guards.would_replace, model.opset_imports))
    is_moved = optimize and sinking.sink_row_factors(model)
    if (guards(model).modified or is_moved) and optimize:
        optimizer.fold(model)
    dtypes.mend(model)
    shields.shield(model)
    common.NameFixPass()(model)


def _save(program: torch.onnx.ONNXProgram, path: Path, options: dict[str, Any]) -> None:
    import torch

    def option(name: str) -> Any:
        return options.get(name, inspect.signature(torch.onnx.export).parameters[name].default)

    save = functools.partial(
        program.save,
        include_initializers=option("export_params"),
        keep_initializers_as_inputs=option("keep_initializers_as_inputs"),
        external_data=option("external_data"),
    )
    saving.save_atomically(path, save)
