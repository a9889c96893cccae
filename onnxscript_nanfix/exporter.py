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

from onnxscript_nanfix import _saving, _upstream, ops
from onnxscript_nanfix.ops import _binding, _declaration
from onnxscript_nanfix.passes import optimizer
from onnxscript_nanfix.targets import get_target

if TYPE_CHECKING:
    import torch


def _fix_names(names: str | Iterable[str], argument: str) -> set[str]:
    given = [names] if isinstance(names, str) else list(names)
    valid = [fix.name for fix in ops.fixes()]
    if unknown := [name for name in given if name not in valid]:
        raise ValueError(
            f"Unknown fix {', '.join(map(repr, unknown))} in {argument}=. "
            f"Valid fixes: {', '.join(valid)}."
        )
    return set(given)


def translation_table(
    *,
    target: str = "onnxruntime",
    exact: bool = False,
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> dict[Callable[..., Any], Callable[..., Any]]:
    """Build a new table for `torch.onnx.export(..., custom_translation_table=...)`.

    Args:
        target: The runtime whose faults are guarded against.
        exact: Also mend the faults whose cure slows a real model down.
        only: Names of the fixes to use, in place of the default ones. See `fixes()`.
        exclude: Names of fixes to leave out.

    Raises:
        ValueError: For an unknown target or fix.
        ImportError: If the installed torch or onnxscript is not supported.
    """
    runtime = get_target(target)
    if only is None:
        chosen = {
            fix.name
            for fix in ops.fixes()
            if (exact or not fix.exact) and fix.target in (None, target)
        }
    else:
        chosen = _fix_names(only, "only")
    if exclude is not None:
        chosen -= _fix_names(exclude, "exclude")

    _upstream.check_exporter()
    # An overload that has an exact fix is exact only through it.
    upgradable = {overload for fix in ops.fixes() if fix.exact for overload in fix.overloads}
    return {
        _upstream.resolve_overload(overload): _binding.bind(
            overload,
            translation,
            target=runtime,
            exact=fix.exact or (exact and overload not in upgradable),
        )
        for fix in sorted(ops.fixes(), key=lambda fix: fix.exact)
        if fix.name in chosen
        for overload, translation in _declaration.translations(fix).items()
    }


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    f: str | os.PathLike[str] | BinaryIO | None = None,
    *,
    target: str = "onnxruntime",
    exact: bool = False,
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export` with the translation table and an optimizer that keeps values.

    `target`, `exact`, `only` and `exclude` are those of `translation_table()`; all other arguments
    and the result are those of `torch.onnx.export`. Entries of your own `custom_translation_table`
    win over ours. If the export fails, an existing file `f` and its data file stay as they were.
    """
    if not options.pop("dynamo", True):
        raise ValueError(
            "dynamo=False selects the TorchScript exporter, which takes no translation table. "
            "The only valid choice is dynamo=True, the default."
        )
    table = translation_table(target=target, exact=exact, only=only, exclude=exclude)
    table.update(options.pop("custom_translation_table", None) or {})
    if isinstance(f, str | os.PathLike):
        _saving.check_destination(Path(f))

    import torch

    optimize = options.pop("optimize", True)
    # Names are given last, as in torch: until then two outputs may be one value, or an input.
    output_names = options.pop("output_names", None) or ()
    if axes := options.get("dynamic_axes"):
        options["dynamic_axes"] = {name: axes[name] for name in axes if name not in output_names}

    program = torch.onnx.export(
        model, args, dynamo=True, custom_translation_table=table, optimize=False, **options
    )
    assert program is not None
    if options.get("verify"):
        # It left a session of the graph as it was. Releasing runs a slow garbage collection.
        program.release()
    input_names = _upstream.take_back_input_names(program.model)
    _restore_output_dtypes(program)
    if optimize:
        optimizer.optimize(program.model)
    _upstream.rename(program.model, input_names, output_names)

    if isinstance(f, str | os.PathLike):
        _save(program, Path(f), options)
    elif f is not None:
        onnx.save(program.model_proto, f)
    return program


def _restore_output_dtypes(program: torch.onnx.ONNXProgram) -> None:
    """Put back the cast that is lost when a 16-bit reduction is the model's last operator."""
    assert program.exported_program is not None
    graph = program.model.graph
    returned: Any = program.exported_program.graph.output_node().args[0]
    specs = program.exported_program.graph_signature.output_specs
    # The signature still names the node before the cast, where the graph returns the cast.
    dtypes = {
        spec.arg.name: _upstream.onnx_dtype(node.meta["val"].dtype)
        for spec, node in zip(specs, returned, strict=True)
        if hasattr(node, "meta") and node.name != spec.arg.name
    }
    for position, value in enumerate(list(graph.outputs)):
        source = _upstream.fx_node(value)
        dtype = dtypes.get(source.name) if source is not None else None
        if dtype is not None and dtype != value.dtype:
            node = ir.node("Cast", [value], {"to": dtype})
            result = node.outputs[0]
            result.name, value.name = value.name, f"{value.name}_wide"
            result.dtype, result.shape = dtype, value.shape
            result.metadata_props.update(value.metadata_props)
            graph.append(node)
            graph.outputs[position] = result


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
    _saving.save_atomically(path, save)
