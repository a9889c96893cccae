"""What `ignore=` names: fixes, operators, kinds of edge input, and refusals."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from onnxscript_nanfix import ops
from onnxscript_nanfix.checking.edges import KINDS
from onnxscript_nanfix.checking.findings import REFUSAL
from onnxscript_nanfix.comparing.report import Finding

_REFUSALS = "refusals"


def _parts(operator: str) -> list[str]:
    parts = operator.removeprefix("torch.ops.").replace("::", ".").split(".")
    return (
        parts
        if len(parts) > 1 and hasattr(getattr(torch.ops, parts[0], None), parts[1])
        else ["aten", *parts]
    )


def _is_operator(name: str) -> bool:
    found: object = torch.ops
    for part in _parts(name):
        found = getattr(found, part, None)
    return callable(found) or hasattr(torch.ops.higher_order, name)


def names(ignore: str | Iterable[str]) -> list[str]:
    given = [ignore] if isinstance(ignore, str) else list(ignore)
    known = {*KINDS, _REFUSALS, *(fix.name for fix in ops.fixes())}
    for name in given:
        if not isinstance(name, str) or not (name in known or _is_operator(name)):
            raise ValueError(
                f"Can't ignore {name!r}: it is no fix, no operator such as 'aten.add', not "
                f"{_REFUSALS!r}, and none of the kinds of input {', '.join(KINDS)}."
            )
    return given


def covers(name: str, finding: Finding) -> bool:
    if name == _REFUSALS:
        return finding.op == REFUSAL
    wanted = _parts(name)
    return name == finding.fix or _parts(finding.op or "")[: len(wanted)] == wanted
