"""A call of a model, and the edge inputs derived from one."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from onnxscript_nanfix import _upstream


def to_array(value: Any) -> np.ndarray:
    """A tensor or a number as ONNX holds it: complex numbers are pairs of reals."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value, np.float32 if isinstance(value, float) else None)
    if value.dtype == torch.bfloat16:
        raise TypeError("bfloat16 can't be checked: ONNX Runtime's Python API has no such arrays.")
    tensor = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    return tensor.numpy(force=True)


def _signature(model: Any) -> inspect.Signature:
    is_program = isinstance(model, torch.export.ExportedProgram)
    return inspect.signature((model.module() if is_program else model).forward)


def leaf_names(arguments: Mapping[str, Any]) -> list[str]:
    """Names such as x_a_0 for `x["a"][0]`, which is how the exporter names nested inputs."""
    pytree = _upstream.pytree()
    paths = (pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(dict(arguments)))
    return ["_".join(re.findall(r"\w+", path)) for path in paths]


@dataclasses.dataclass(frozen=True)
class Call:
    """Positional and keyword arguments, nested in any way, with a label for reports."""

    label: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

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
        return _upstream.pytree().tree_leaves((self.args, self.kwargs))

    def names(self, model: Any) -> list[str]:
        """The leaves' names, as the exporter derives them from the signature of `forward`."""
        if isinstance(model, torch.export.ExportedProgram):
            specs = model.graph_signature.input_specs
            return [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
        bound = _signature(model).bind_partial(*self.args).arguments
        return leaf_names(bound) + leaf_names(self.kwargs)

    def dynamic_shapes(self, model: torch.nn.Module, axes: Mapping[int, Iterable[int]]) -> Any:
        """The `dynamic_shapes` that make these axes of these leaves dynamic where they can be."""
        call, shapes = self.copy(), torch.export.ShapesCollection()
        for position, dynamic in axes.items():
            if dims := dict.fromkeys(dynamic, torch.export.Dim.AUTO):
                shapes[call.leaves[position]] = dims
        return shapes.dynamic_shapes(model, call.args, call.kwargs) if len(shapes) else None

    def export(self, export: Callable[..., Any], model: Any, **options: Any) -> Any:
        """Call `torch.onnx.export` or its like on a copy of these arguments."""
        call = self.copy()
        # The empty dict keeps a dict in last place from being read as the keywords.
        args = call.args if call.kwargs else (*call.args, {})
        return export(model, args, kwargs=call.kwargs, **{"verbose": False, **options})

    def with_leaves(self, label: str, changed: Mapping[int, Any]) -> Call:
        leaves, structure = _upstream.pytree().tree_flatten((self.args, self.kwargs))
        leaves = [changed.get(position, leaf) for position, leaf in enumerate(leaves)]
        return Call(label, *_upstream.pytree().tree_unflatten(leaves, structure))

    def copy(self) -> Call:
        """With tensors of its own, for a model that writes to its inputs."""
        tensors = {i: x.detach().clone() for i, x in enumerate(self.leaves) if torch.is_tensor(x)}
        return self.with_leaves(self.label, tensors)

    def with_tensors(self, label: str, contents: Any, model: Any) -> Call:
        """This call with its tensors replaced by those of a file: by name, or else in order."""
        pytree = _upstream.pytree()
        contents = pytree.tree_map_only(np.ndarray, torch.from_numpy, contents)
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


def _filled(x: torch.Tensor, where: Any, value: float) -> torch.Tensor:
    result = x.detach().clone(memory_format=torch.contiguous_format)
    result[where] = value
    return result


def _mask_values(name: str, x: torch.Tensor) -> list[float]:
    """The values that may mean "padding" if x is a mask; none if it isn't one."""
    named = "mask" in name.lower() or "pad" in name.lower()
    if x.dtype == torch.bool:
        return [False, True]  # torch's own modules use both conventions.
    zeros_and_ones = bool(((x == 0) | (x == 1)).all() and (x == 1).any())
    if not x.is_floating_point():
        # Were these token ids or indices, 0 would be a valid one too.
        return [0] if zeros_and_ones else []
    if named and zeros_and_ones:
        return [0]
    if (named or bool((x == -math.inf).any())) and bool(((x == 0) | (x <= -1e4)).all()):
        return [-math.inf]
    return []


def _paddings(name: str, x: torch.Tensor, value: float) -> Iterator[tuple[str, torch.Tensor]]:
    if x.dim() > 0:
        row = (-1,) * (x.dim() - 1)
        yield f"{name} with an all-padding row ({value})", _filled(x, row, value)
        if x.shape[-1] > 1:
            left = (*row[:1], ..., slice(x.shape[-1] // 2))
            yield f"{name} with left padding ({value})", _filled(x, left, value)


def _edges(
    name: str, x: torch.Tensor, generator: torch.Generator
) -> Iterator[tuple[str, torch.Tensor]]:
    if x.dim() > 1:
        yield f"{name} with a zero row", _filled(x, (0,) * (x.dim() - 1), 0)
    if x.dim() > 2:
        yield f"{name} with a zero sample", _filled(x, 0, 0)
    yield f"{name} all zeros", _filled(x, ..., 0)

    largest = torch.finfo(x.dtype).max
    for factor in (100, -100, 1e4, 1e-4, 1e-9):
        scaled = (x.detach().double() * factor).clamp(-largest, largest).to(x.dtype)
        yield f"{name} times {factor:g}", scaled

    anywhere = int(torch.randint(x.numel(), (), generator=generator))
    for value in (math.nan, math.inf, -math.inf):
        for flat in sorted({0, x.numel() // 2, x.numel() - 1, anywhere}):
            index = tuple(int(i) for i in torch.unravel_index(torch.tensor(flat), x.shape))
            yield f"{name} with {value} at {list(index)}", _filled(x, index, value)


def edge_calls(example: Call, names: list[str], seed: int) -> Iterator[Call]:
    """The example with one input at a time made awkward. Token ids and indices stay as they are."""
    generator = torch.Generator().manual_seed(seed)
    signals = {}
    for position, (name, x) in enumerate(zip(names, example.leaves, strict=True)):
        if not torch.is_tensor(x) or x.numel() == 0 or x.is_complex():
            continue
        variants = [each for value in _mask_values(name, x) for each in _paddings(name, x, value)]
        if x.is_floating_point() and not variants:
            signals[position] = torch.zeros_like(x)
            variants = list(_edges(name, x, generator))
        for label, variant in variants:
            yield example.with_leaves(label, {position: variant})
    if len(signals) > 1:
        yield example.with_leaves("all inputs zero", signals)
