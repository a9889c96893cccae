"""The JSON file of a target."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from onnxscript_nanfix.files import loading, saving
from onnxscript_nanfix.guards._declaration import SYMPTOMS
from onnxscript_nanfix.targets.target import DTYPES, Fault, Key, Target, including

FOLDER = Path(__file__).with_name("shipped")
_FORMAT, _VERSION = "onnxscript-nanfix target", 1
_TEXTS = {
    "name": "name",
    "runtime": "runtime",
    "runtime_version": "version",
    "processor": "processor",
}
# Of the cures that earlier targets name, and that are gone.
_SUCCESSORS = {"keeping_nan_by_bytes": "keeping_nan_by_sum"}
# By the source code whose faults an earlier target counts too, the target that has measured them.
_MEASURED_SINCE = {"ONNX Runtime's CUDA kernels": "cuda"}
_FIELDS = [field.name for field in dataclasses.fields(Fault)]
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def as_text(target: Target) -> str:
    """With a line for each entry, so that two measurements can be compared by their lines."""
    faults: dict[tuple[str, Fault], list[str]] = {}
    for (op_type, dtype), fault in target.faults.items():
        faults.setdefault((op_type, fault), []).append(_NAMES[dtype])
    untested: dict[tuple[str, str], list[str]] = {}
    for (op_type, dtype), reason in target.untested.items():
        untested.setdefault((_NAMES[dtype], reason), []).append(op_type)

    def lines(entries: list[dict[str, Any]]) -> str:
        texts = sorted(json.dumps(each, sort_keys=True) for each in entries)
        return "[" + ",".join(f"\n  {each}" for each in texts) + "\n ]"

    def by_operator(entries: dict[str, list[dict[str, Any]]]) -> str:
        texts = (
            f"\n  {json.dumps(op)}: {' '.join(lines(entries[op]).split())}"
            for op in sorted(entries)
        )
        return "{" + ",".join(texts) + "\n }"

    entries: dict[str, list[dict[str, Any]]] = {}
    for (op_type, fault), dtypes in faults.items():
        lists = {field: sorted(getattr(fault, field)) for field in _FIELDS if getattr(fault, field)}
        entries.setdefault(op_type, []).append({"dtypes": sorted(dtypes), **lists})
    parts = {key: json.dumps(getattr(target, field)) for key, field in _TEXTS.items()}
    parts |= {
        "format": json.dumps(_FORMAT),
        "version": str(_VERSION),
        "faults": by_operator(entries),
    }
    if target.sound_rewrites:
        parts["sound_rewrites"] = json.dumps(sorted(target.sound_rewrites))
    parts["untested"] = lines(
        [
            {"dtype": d, "reason": why, "operators": sorted(ops)}
            for (d, why), ops in untested.items()
        ]
    )
    return "{\n" + ",\n".join(f' "{key}": {parts[key]}' for key in sorted(parts)) + "\n}\n"


def save(target: Target, path: Path) -> None:
    saving.check_destination(path)
    saving.save_atomically(path, lambda scratch: scratch.write_text(as_text(target), "utf-8"))


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{str(value)[:40]!r} is no {kind.__name__}")
    return value


def _names(value: Any) -> frozenset[str]:
    return frozenset(_typed(each, str) for each in _typed(value, list))


def _fault(entry: dict[str, Any]) -> Fault:
    lists = (_names(entry.get(field, [])) for field in _FIELDS[1:])
    current = (frozenset(_SUCCESSORS.get(name, name) for name in each) for each in lists)
    fault = Fault(_names(entry["symptoms"]), *current)
    if unknown := (fault.symptoms | fault.uncured) - {*SYMPTOMS} or entry.keys() - {
        "dtypes",
        *_FIELDS,
    }:
        raise KeyError(min(unknown))
    return fault


def _target(data: dict[str, Any]) -> Target:
    faults: dict[Key, Fault] = {
        (op_type, DTYPES[dtype]): _fault(entry)
        for op_type, entries in _typed(data["faults"], dict).items()
        for entry in _typed(entries, list)
        for dtype in _names(_typed(entry, dict)["dtypes"])
    }
    untested = {
        (op_type, DTYPES[entry["dtype"]]): _typed(entry["reason"], str)
        for entry in _typed(data["untested"], list)
        for op_type in _names(_typed(entry, dict)["operators"])
    }
    texts = {field: _typed(data[key], str) for key, field in _TEXTS.items()}
    sound = _names(data.get("sound_rewrites", []))
    target = Target(**texts, faults=faults, untested=untested, sound_rewrites=sound)
    for source in _names(data.get("sources_read", [])):
        measured = load(FOLDER / f"{_MEASURED_SINCE[source]}.json")
        target = dataclasses.replace(target, faults=including(target, measured).faults)
    return target


def load(path: Path) -> Target:
    loading.require_file(path)
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no saved target, or is damaged: {error}") from error
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise ValueError(f"{path} is no saved target. `measure` writes one.")
    if type(version := data.get("version")) is int and version > _VERSION:
        raise ValueError(
            f"{path} is in a newer format, version {version}, and this release reads version "
            f"{_VERSION}. Upgrade onnxscript-nanfix, or measure again."
        )
    try:
        if type(version) is not int or version < 1:
            raise TypeError(f"its version is {version!r}")
        return _target(data)
    except KeyError as error:
        raise ValueError(f"{path} is damaged: {error} is missing or unknown.") from error
    except TypeError as error:
        raise ValueError(f"{path} is damaged: {error}.") from error
