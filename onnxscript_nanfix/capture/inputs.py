"""A call of a model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import Dim
from torch.export import dynamic_shapes as shapes_module

from onnxscript_nanfix._upstream import required
from onnxscript_nanfix.capture import caches
from onnxscript_nanfix.capture.calls import pytree

# The position of a leaf, and one of its axes. A number is its own axis 0.
Axis = tuple[int, int]


def to_array(value: Any) -> np.ndarray:
    """A tensor or a number as ONNX holds it: complex numbers are pairs of reals."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value, np.float32 if isinstance(value, float) else None)
    if value.dtype == torch.bfloat16:
        return value.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    tensor = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    return tensor.numpy(force=True)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


def has_values(x: Any) -> bool:
    """False for a tensor that has only a shape."""
    return not (torch.is_tensor(x) and (x.is_meta or is_fake(x)))


def mask_values(name: str, x: torch.Tensor) -> list[float]:
    """The values that may mean "padding" if x is a mask; none if it isn't one."""
    named = "mask" in name.lower() or "pad" in name.lower()
    if x.dtype == torch.bool:
        return [False, True]  # torch's own modules use both conventions.
    if not has_values(x):
        return [0] if named or not x.is_floating_point() else []
    zeros_and_ones = bool(((x == 0) | (x == 1)).all() and (x == 1).any())
    if not x.is_floating_point():
        # Were these token ids or indices, 0 would be a valid one too.
        return [0] if zeros_and_ones else []
    if named and zeros_and_ones:
        return [0]
    if (named or bool((x == -math.inf).any())) and bool(((x == 0) | (x <= -1e4)).all()):
        return [-math.inf]
    return []


def resized(x: torch.Tensor, axis: int, size: int, *, blend: bool) -> torch.Tensor:
    """Cut or repeated, so that every value is one that the model may be given."""
    if not x.numel():
        return x.new_ones(*x.shape[:axis], size, *x.shape[axis + 1 :])
    positions = torch.arange(size, device=x.device)
    result = x.detach().index_select(axis, positions % x.shape[axis])
    if not blend or size <= x.shape[axis]:
        return result
    # Blended with other elements, since copies could hide a wrong index.
    added = result.narrow(axis, x.shape[axis], size - x.shape[axis])
    generator = torch.Generator().manual_seed(size)
    others = x.detach().flatten()[torch.randint(x.numel(), added.shape, generator=generator)]
    added.copy_(torch.where(others.isfinite(), added * 0.75 + others * 0.25, added))
    return result


def signature_of(model: Any) -> inspect.Signature:
    is_program = isinstance(model, torch.export.ExportedProgram)
    module = model.module() if is_program else model
    function = module.forward if isinstance(module, torch.nn.Module) else module
    if not isinstance(function, torch.ScriptMethod):
        return inspect.signature(function)
    empty, kind = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [
            inspect.Parameter(
                a.name, kind, default=a.default_value if a.has_default_value() else empty
            )
            for a in function.schema.arguments[1:]
        ]
    )


def bound(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """A call's arguments by name. A keyword that goes to `**kwargs` has its own name too."""
    return bound_to(signature_of(model), args, kwargs)


def bound_to(
    signature: inspect.Signature, args: Any, kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    found = dict(signature.bind(*args, **kwargs or {}).arguments)
    rest = (p.name for p in signature.parameters.values() if p.kind == p.VAR_KEYWORD)
    keywords = found.pop(next(rest, ""), {})
    return found | keywords


def is_hint(spec: Any, hint: Any) -> bool:
    return getattr(spec, "type", None) == hint.type


def _is_static(spec: Any) -> bool:
    return spec is None or isinstance(spec, int) or is_hint(spec, Dim.STATIC)


def leaf_names(arguments: Mapping[str, Any]) -> list[str]:
    """Names such as x_a_0 for `x["a"][0]`, which is how the exporter names nested inputs."""
    paths = (pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(dict(arguments)))
    return ["_".join(re.findall(r"\w+", path)) for path in paths]


@dataclasses.dataclass(frozen=True)
class Call:
    """Positional and keyword arguments, nested in any way, with a label for reports."""

    label: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # "given", or one of the kinds of edge input.
    kind: str = "given"
    # Whether it may lie beyond what the model is meant for.
    is_extreme: bool = False

    @classmethod
    def of(cls, label: str, model: Any, args: Any, kwargs: Mapping[str, Any] | None = None) -> Call:
        """As in `torch.onnx.export`, a last dict holds keywords, but only if the model has them."""
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        if not kwargs and args and isinstance(args[-1], dict):
            with contextlib.suppress(TypeError):
                signature_of(model).bind(*args[:-1], **args[-1])
                args, kwargs = args[:-1], args[-1]
        return cls(label, args, dict(kwargs or {}))

    @functools.cached_property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    def is_number(self, axis: Axis) -> bool:
        return not torch.is_tensor(self.leaves[axis[0]])

    def size(self, axis: Axis) -> int:
        leaf = self.leaves[axis[0]]
        return int(leaf.shape[axis[1]] if torch.is_tensor(leaf) else leaf)

    def names(self, model: Any) -> list[str]:
        """The leaves' names, as the exporter derives them from the signature of `forward`."""
        if isinstance(model, torch.export.ExportedProgram):
            specs = model.graph_signature.input_specs
            return [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
        given = signature_of(model).bind_partial(*self.args).arguments
        known = caches.names((self.args, self.kwargs), caches.PAST)
        found = leaf_names(given) + leaf_names(self.kwargs)
        return [known.get(position, name) for position, name in enumerate(found)]

    @required()
    def _ordered(self, model: Any) -> tuple[dict[str, Any], list[int]]:
        """The arguments in the order of the signature, and the positions of their leaves."""
        counter = itertools.count()

        def positions(argument: Any) -> list[int]:
            return [next(counter) for _ in pytree.tree_leaves(argument)]

        args = tuple(map(positions, self.args))
        kwargs = {name: positions(each) for name, each in self.kwargs.items()}
        order = pytree.tree_leaves(bound(model, args, kwargs))
        return bound(model, self.args, self.kwargs), order

    @required()
    def axis_specs(self, model: Any, dynamic_shapes: Any) -> dict[Axis, Any]:
        """What `dynamic_shapes` says of each axis that it doesn't leave static."""
        if hasattr(dynamic_shapes, "dynamic_shapes"):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, self.args, self.kwargs)
        if not dynamic_shapes:
            return {}
        arguments: Any
        arguments, order = self._ordered(model)
        if not isinstance(dynamic_shapes, dict):
            arguments = type(dynamic_shapes)(arguments.values())
        parts: list[Any] = []
        shapes_module._tree_map_with_path(
            lambda _path, _leaf, part: parts.append(part),
            *(arguments, dynamic_shapes),
            tree_name="inputs",
        )
        leaves = self.leaves
        specs: dict[Axis, Any] = {}
        for position, part in zip(order, parts, strict=True):
            if not isinstance(part, dict):
                part = dict(enumerate(part if isinstance(part, list | tuple) else [part]))
            rank = max(getattr(leaves[position], "ndim", 1), 1)
            specs |= {(position, axis % rank): spec for axis, spec in part.items()}
        return {axis: spec for axis, spec in specs.items() if not _is_static(spec)}

    def by_name(self, model: Any) -> dict[str, Any]:
        return self._ordered(model)[0]

    @required()
    def dynamic_shapes(self, model: torch.nn.Module, specs: Mapping[Axis, Any]) -> dict[str, Any]:
        """The `dynamic_shapes` that say this of these axes."""
        arguments, order = self._ordered(model)
        positions = iter(order)

        def part(_path: Any, leaf: Any) -> Any:
            position = next(positions)
            dims = {axis: spec for (at, axis), spec in specs.items() if at == position}
            return (dims or None) if torch.is_tensor(leaf) else dims.get(0)

        return dict(shapes_module._tree_map_with_path(part, arguments))

    def hinted(self, model: torch.nn.Module, axes: Collection[Axis], hint: Any = Dim.AUTO) -> Any:
        return self.dynamic_shapes(model, dict.fromkeys(axes, hint)) if axes else None

    def export(self, export: Callable[..., Any], model: Any, **options: Any) -> Any:
        """Call `torch.onnx.export` or its like on a copy of these arguments."""
        call = self.copy()
        # The empty dict keeps a dict in last place from being read as the keywords.
        args = call.args if call.kwargs else (*call.args, {})
        return export(model, args, kwargs=call.kwargs, **{"verbose": False, **options})

    def with_leaves(self, label: str, changed: Mapping[int, Any]) -> Call:
        leaves, structure = pytree.tree_flatten((self.args, self.kwargs))
        leaves = [changed.get(position, leaf) for position, leaf in enumerate(leaves)]
        return Call(label, *pytree.tree_unflatten(leaves, structure))

    def copy(self) -> Call:
        """With tensors of its own, for a model that writes to its inputs."""
        tensors = {i: x.detach().clone() for i, x in enumerate(self.leaves) if torch.is_tensor(x)}
        return self.with_leaves(self.label, tensors)

    def distinct(self) -> Call:
        """A copy for torch, which takes one tensor in two places, or a weight, for one input."""
        copy = self.copy()
        for old, new in zip(self.leaves, copy.leaves, strict=True):
            if torch.is_tensor(old):
                new.requires_grad_(old.requires_grad)
        return copy

    def with_tensors(self, label: str, contents: Any, model: Any) -> Call:
        """This call with its tensors replaced by those of a file: by name, or else in order."""
        contents = pytree.tree_map_only(np.ndarray, to_tensor, contents)
        names = self.names(model)
        wanted = {names[i]: i for i, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)}
        if isinstance(contents, Mapping):
            leaves = zip(leaf_names(contents), pytree.tree_leaves(dict(contents)), strict=True)
            given = {name: leaf for name, leaf in leaves if name in wanted or torch.is_tensor(leaf)}
            if given.keys() != wanted.keys():
                raise ValueError(
                    f"{label} has the inputs {list(given)}, but the model takes {list(wanted)}."
                )
        else:
            tensors = [leaf for leaf in pytree.tree_leaves(contents) if torch.is_tensor(leaf)]
            if len(tensors) != len(wanted):
                raise ValueError(
                    f"{label} has {len(tensors)} tensors, but the model takes {list(wanted)}."
                )
            given = dict(zip(wanted, tensors, strict=True))
        call = self.with_leaves(label, {wanted[name]: given[name] for name in wanted})
        return call.like(self, model)

    def like(self, example: Call, model: Any) -> Call:
        """This call, arranged like the example. Raises if it is of another kind."""
        signature, names = signature_of(model), example.names(model)
        positional = list(signature.bind_partial(*example.args).arguments)[len(self.args) :]
        moved = [self.kwargs[name] for name in positional if name in self.kwargs]
        keywords = set(self.kwargs) - set(positional)
        if keywords != set(example.kwargs):
            raise ValueError(
                f"{self.label} has the keywords {sorted(keywords)}, "
                f"but the example has {sorted(example.kwargs)}."
            )
        call = Call(self.label, (*self.args, *moved), {k: self.kwargs[k] for k in example.kwargs})
        if len(call.leaves) != len(names):
            raise ValueError(f"{self.label} has {len(call.leaves)} values, not {len(names)}.")
        for name, given, wanted in zip(names, call.leaves, example.leaves, strict=True):
            if torch.is_tensor(wanted) and getattr(given, "dtype", None) != wanted.dtype:
                found = given.dtype if torch.is_tensor(given) else type(given).__name__
                raise ValueError(f"{self.label}: {name!r} has dtype {found}, not {wanted.dtype}.")
        return call
