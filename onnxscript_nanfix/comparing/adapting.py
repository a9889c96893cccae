"""Hold the inputs that people have saved to a model's signature."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing.comparer import is_float
from onnxscript_nanfix.comparing.feeding import Labelled, required
from onnxscript_nanfix.comparing.report import listed
from onnxscript_nanfix.files import inputs as files
from onnxscript_nanfix.runtimes import Feeds, has_shape, misfit

# Arrays by name or in order, or the path of a file or a folder that has them.
Input = Mapping[str, Any] | str | os.PathLike[str]


def labelled(inputs: Iterable[Input] | Input | None) -> dict[str, Any]:
    """A list of inputs, or one alone, each with a label."""
    is_one = isinstance(inputs, Mapping | np.ndarray | str | os.PathLike)
    given: list[Any] = [inputs] if is_one else list(inputs or ())  # type: ignore[arg-type]
    found: dict[str, Any] = {}
    for position, each in enumerate(given):
        is_path = isinstance(each, str | os.PathLike)
        found |= files.read_arrays([Path(each)]) if is_path else {f"inputs[{position}]": each}
    return found


@np.errstate(all="ignore")
def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """None if more is lost than a float's last digits."""
    if dtype.kind == "O":
        return array.astype(dtype) if array.dtype.kind == "U" else None
    if array.dtype.kind in "cOSUMm" and dtype.kind != "c":
        return None
    result = array.astype(dtype)
    if dtype.kind == "c" or not (is_float(array) and is_float(result)):
        return result if np.array_equal(result.astype(object), array.astype(object)) else None
    size = np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0)
    overflows = (np.isinf(result) != np.isinf(array)).any()
    return None if overflows or 0 < size < float(ml_dtypes.finfo(dtype).tiny) else result


def _stacked(array: np.ndarray, value: ir.Value) -> list[np.ndarray] | None:
    """The samples along a further axis, or along a batch axis that is fixed at 1."""
    if array.ndim and len(array):
        if has_shape(array.shape[1:], value):
            return [array[n, ...] for n in range(len(array))]
        if has_shape((1, *array.shape[1:]), value):
            return np.split(array, len(array))
    return None


class Adapter:
    """`notes` says what was adjusted."""

    def __init__(self, model: ir.Model) -> None:
        self._wanted = required(model)
        self._known = {str(each.name): each for each in model.graph.inputs}
        self._done: dict[str, None] = {}

    @property
    def notes(self) -> list[str]:
        return [f"Adjusted the inputs: {listed(list(self._done))}."] if self._done else []

    def _named(self, label: str, given: Any) -> dict[str, Any]:
        wanted = list(self._wanted)
        if not isinstance(given, Mapping):
            arrays = list(given) if isinstance(given, list | tuple) else [given]
            if len(arrays) != len(wanted):
                raise ValueError(f"{label} has {len(arrays)} arrays, but the model takes {wanted}.")
            return dict(zip(wanted, arrays, strict=True))
        if not self._wanted.keys() <= given.keys():
            raise ValueError(f"{label} has the inputs {list(given)}, but the model takes {wanted}.")
        for name in (each for each in given if each not in self._known):
            self._done[f"left out {name!r}, which the model doesn't take"] = None
        return {name: given[name] for name in given if name in self._known}

    def _typed(self, label: str, name: str, array: np.ndarray) -> np.ndarray:
        dtype = self._known[name].dtype.numpy()  # type: ignore[union-attr]
        if array.dtype == dtype:
            return array
        if (result := _converted(array, dtype)) is None:
            problem = misfit(array, self._known[name])
            raise ValueError(f"{label}: {name!r} {problem}, which can't hold these values.")
        if array.dtype.kind != "U":
            self._done[f"converted {name!r} from {array.dtype} to {dtype}"] = None
        return result

    def _forms(self, label: str, name: str, given: Any) -> list[Any]:
        """One for all samples, or one for each."""
        value = self._known[name]
        if not isinstance(value.type, ir.TensorType):
            return [given]
        array = self._typed(label, name, np.asarray(given))
        if has_shape(array.shape, value):
            return [array]
        if has_shape((1, *array.shape), value):
            self._done[f"gave {name!r} a batch axis"] = None
            return [array[None]]
        if (samples := _stacked(array, value)) is None:
            raise ValueError(f"{label}: {name!r} {misfit(array, value)}.")
        self._done[f"took {name!r} for samples along its first axis"] = None
        return samples

    def _samples(self, label: str, given: Any) -> Labelled:
        named = self._named(label, given)
        forms = {name: self._forms(label, name, each) for name, each in named.items()}
        counts = {name: len(each) for name, each in forms.items() if len(each) > 1}
        if not counts:
            return {label: {name: each[0] for name, each in forms.items()}}
        if len(set(counts.values())) > 1:
            raise ValueError(f"{label} stacks unequal numbers of samples: {counts}.")
        count = max(counts.values())
        for name in forms.keys() - counts.keys():
            shape = getattr(forms[name][0], "shape", ())
            if shape[:1] == (count,) and _stacked(forms[name][0], self._known[name]):
                raise ValueError(
                    f"{label} stacks {count} samples of {next(iter(counts))!r}, and {name!r} may "
                    "be one batch or as many samples. Save each sample to a file of its own."
                )

        def sample(number: int) -> Feeds:
            return {name: each[number % len(each)] for name, each in forms.items()}

        return {f"{label}[{number}]": sample(number) for number in range(count)}

    def fitted(self, inputs: Mapping[str, Any]) -> Labelled:
        found: Labelled = {}
        for label, given in inputs.items():
            is_of_samples = isinstance(given, files.Folder) and len(self._wanted) == 1
            if is_of_samples and not self._wanted.keys() <= given.keys():
                for stem, array in given.items():
                    found |= self._samples(str(Path(label, f"{stem}.npy")), array)
            else:
                found |= self._samples(label, given)
        return found
