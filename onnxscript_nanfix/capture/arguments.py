"""From the arguments of an export as people write them, to those that torch takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim

from onnxscript_nanfix.capture import caches, containing, eager
from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.inputs import Axis, Call, signature_of, to_array
from onnxscript_nanfix.comparing.comparer import Tolerance, compare_all


def _as_axes(spec: Any) -> dict[int, Any] | None:
    """What is said of one tensor, as a dict. None for anything else."""
    if isinstance(spec, dict):
        return spec if all(isinstance(key, int) for key in spec) else None
    is_flat = isinstance(spec, list | tuple) and all(map(pytree.tree_is_leaf, spec))
    return dict(enumerate(spec)) if is_flat and any(spec) else None


def _with_caches(call: Call, change: Any) -> Call:
    def changed(value: Any) -> Any:
        return change(value) if caches.is_cache(value) else value

    return Call(
        call.label, *pytree.tree_map(changed, (call.args, call.kwargs), is_leaf=caches.is_cache)
    )


def _with_tensors_in_caches(model: torch.nn.Module, call: Call) -> Call:
    """A blank cache lacks tensors that could be inputs. A run of the model gives their shapes."""

    def run(given: Call) -> tuple[list[Any], list[Any]]:
        """The caches after a call, and its other outputs."""
        own = given.copy()
        with containing.preserving_random_state(), eager.preserving(model), torch.no_grad():
            leaves = pytree.tree_leaves(model(*own.args, **own.kwargs), is_leaf=caches.is_cache)
        outputs = [to_array(each) for each in leaves if torch.is_tensor(each)]
        return caches.among((own.args, own.kwargs)), outputs

    filled, expected = run(call)
    sources = iter(filled)
    shaped = _with_caches(call, lambda cache: caches.shaped_like(cache, next(sources)))
    if compare_all(run(shaped)[1], expected, Tolerance()):
        raise ValueError(
            "The model answers differently for a blank cache and for one of zeros, so one file "
            "can't serve both. Give the example a cache that a first call has filled."
        )
    return shaped


def with_caches(model: Any, call: Call) -> Call:
    """The call, with each cache in a form whose tensors are all that a file needs of it."""
    caches.register(model)
    found = caches.among((call.args, call.kwargs))
    if not found or not isinstance(model, torch.nn.Module):
        return call
    call = _with_caches(call, caches.as_input)
    is_blank = any(map(caches.is_blank, caches.among((call.args, call.kwargs))))
    return _with_tensors_in_caches(model, call) if is_blank else call


def _spread_over_caches(model: torch.nn.Module, call: Call, shapes: Any) -> Any:
    """Beside a cache, one entry may stand for all its tensors, and a static one may be left out."""
    arguments = call.by_name(model)
    if not caches.among(arguments) or not isinstance(shapes, dict | list | tuple):
        return shapes
    if not isinstance(shapes, dict) and len(shapes) > len(arguments):
        return shapes
    given = shapes if isinstance(shapes, dict) else dict(zip(arguments, shapes, strict=False))
    found = call.dynamic_shapes(model, {}) | {k: v for k, v in given.items() if v is not None}
    for name, value in arguments.items():
        if caches.is_cache(value) and (axes := _as_axes(given.get(name))) is not None:
            found[name] = caches.spread(value, axes)
    return found


def _axes_of(name: str, axes: Any, x: torch.Tensor) -> dict[int, Any]:
    found = dict(axes) if isinstance(axes, Mapping) else dict.fromkeys(axes or (), Dim.DYNAMIC)
    if wrong := [a for a in found if not isinstance(a, int) or not -x.ndim <= a < x.ndim]:
        raise ValueError(f"dynamic_axes has the axis {wrong[0]!r} for {name!r}, of rank {x.ndim}.")
    return {axis % x.ndim: spec for axis, spec in found.items()}


def _from_dynamic_axes(
    model: torch.nn.Module, call: Call, given: Mapping[str, Any], options: Mapping[str, Any]
) -> Any:
    """`input_names` count the tensors, however they are nested."""
    leaves, own = call.leaves, call.names(model)
    tensors = [position for position, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    positions = {own[position]: position for position in tensors}
    positions |= zip(options.get("input_names") or (), tensors, strict=False)
    specs: dict[Axis, Any] = {}
    for name, cache in call.by_name(model).items():
        if caches.is_cache(cache) and (whole := given.get(name) or given.get(caches.PAST)):
            first = pytree.tree_leaves(cache)[0]
            start = next(n for n, leaf in enumerate(leaves) if leaf is first)
            for position, axes in enumerate(
                caches.spread(cache, _axes_of(name, whole, first)), start
            ):
                specs |= {(position, axis): spec for axis, spec in (axes or {}).items()}
    for name in given.keys() & positions.keys():
        axes = _axes_of(name, given[name], leaves[positions[name]])
        specs |= {(positions[name], axis): spec for axis, spec in axes.items()}
    return call.dynamic_shapes(model, specs) if specs else None


def _goes_by_input_names(model: torch.nn.Module, call: Call, options: Mapping[str, Any]) -> bool:
    """Of `dynamic_shapes`. The names of the arguments go first."""
    shapes, own = options.get("dynamic_shapes"), call.by_name(model)
    if not isinstance(shapes, dict) or shapes.keys() <= own.keys():
        return False
    return shapes.keys() <= {*(options.get("input_names") or ()), *call.names(model)} and bool(
        options.get("input_names")
    )


def _in_order(model: torch.nn.Module, call: Call) -> Call:
    """With `dynamic_axes`, the inputs come in the order of the signature."""
    order = [*signature_of(model).parameters, *call.kwargs]
    keywords = sorted(call.kwargs.items(), key=lambda each: order.index(each[0]))
    return Call(call.label, call.args, dict(keywords))


def prepared(model: Any, call: Call, options: Mapping[str, Any]) -> tuple[Call, dict[str, Any]]:
    """The call, and the options with `dynamic_shapes` in place of `dynamic_axes`."""
    options = dict(options)
    shapes: Any = options.get("dynamic_shapes")
    if hasattr(shapes, "dynamic_shapes"):
        # A `ShapesCollection` knows the tensors by who they are, so it is read before any copy.
        options["dynamic_shapes"] = shapes.dynamic_shapes(model, call.args, call.kwargs)
    call = with_caches(model, call).distinct()
    if not isinstance(model, torch.nn.Module) or not (call.args or call.kwargs):
        return call, options
    if _goes_by_input_names(model, call, options):
        named = {name: _as_axes(spec) for name, spec in shapes.items()}
        options["dynamic_shapes"] = _from_dynamic_axes(model, call, named, options)
        options.pop("dynamic_axes", None)
    elif (axes := options.pop("dynamic_axes", None)) and options.get("dynamic_shapes") is None:
        call = _in_order(model, call)
        options["dynamic_shapes"] = _from_dynamic_axes(model, call, axes, options)
    elif options.get("dynamic_shapes") is not None:
        options["dynamic_shapes"] = _spread_over_caches(model, call, options["dynamic_shapes"])
    return call, options


def arranged(model: Any, args: Any, options: Mapping[str, Any]) -> tuple[Call, dict[str, Any]]:
    """`prepared`, for the arguments of `torch.onnx.export`."""
    options = dict(options)
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    keywords = options.pop("kwargs", None)
    is_asked = isinstance(model, getattr(torch.onnx, "ExportableModule", ()))
    if is_asked and not (args or keywords):
        args, keywords = model.example_arguments()
        for name in ("input_names", "output_names", "dynamic_shapes"):
            if options.get(name) is None:
                options[name] = getattr(model, name)()
    if not keywords and args and isinstance(args[-1], dict):
        args, keywords = args[:-1], args[-1]
    return prepared(model, Call("the example", args, dict(keywords or {})), options)
