"""A call of a model."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch

from onnxscript_nanfix.capture.calls import pytree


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


def _signature(model: Any) -> inspect.Signature:
    is_program = isinstance(model, torch.export.ExportedProgram)
    return inspect.signature((model.module() if is_program else model).forward)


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
                _signature(model).bind(*args[:-1], **args[-1])
                args, kwargs = args[:-1], args[-1]
        return cls(label, args, dict(kwargs or {}))

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    def names(self, model: Any) -> list[str]:
        """The leaves' names, as the exporter derives them from the signature of `forward`."""
        if isinstance(model, torch.export.ExportedProgram):
            specs = model.graph_signature.input_specs
            return [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
        bound = _signature(model).bind_partial(*self.args).arguments
        return leaf_names(bound) + leaf_names(self.kwargs)

    def dynamic_shapes(self, model: torch.nn.Module, axes: Collection[tuple[int, int]]) -> Any:
        """The `dynamic_shapes` that make these axes of these leaves dynamic where they can be."""
        call, shapes = self.copy(), torch.export.ShapesCollection()
        for position, leaf in enumerate(call.leaves):
            if dims := {axis: torch.export.Dim.AUTO for at, axis in axes if at == position}:
                shapes[leaf] = dims
        return shapes.dynamic_shapes(model, call.args, call.kwargs) if len(shapes) else None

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
        signature, names = _signature(model), example.names(model)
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
