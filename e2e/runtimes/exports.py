"""The float32 known failures of the basic kinds and the basic operators."""

import functools

import torch

from e2e import contract, harness, known_failures

_EDGES = known_failures.EDGES.float()
_KINDS = ("torch.xlogy", "x.sign()", "x.clamp", "x.am", "(x ", "x / ", "F.scaled", "x.argmax")
_KINDS += ("x.max(", "F.max_pool", "x.scatter_reduce(0, y, z, 'amax'")

CASES = {
    source: inputs
    for source, *inputs in (
        *(case for case in known_failures.THROUGH_THE_TABLE if case[0].startswith(_KINDS)),
        *((f"{call}(x)", _EDGES) for call in ("F.relu", "F.relu6", "F.elu", "F.hardsigmoid")),
        *((f"{call}(x)", _EDGES) for call in ("F.logsigmoid", "F.selu")),
        *((f"torch.{name}(x)", _EDGES) for name in ("isnan", "isinf", "exp", "log1p", "expm1")),
        *((f"x.{name}(y)", _EDGES, _EDGES.flip(0)) for name in ("maximum", "minimum")),
        *(
            (f"x.{name}(1)", known_failures.ROWS)
            for name in ("softmax", "log_softmax", "logsumexp")
        ),
        ("F.threshold(x, 1.0, 0.0)", _EDGES),
        ("x * 0.0", _EDGES),
        ("x.topk(2).values", known_failures.ROWS),
    )
    if inputs[0].dtype == torch.float32
}


@functools.cache
def _exported(source, door, target):
    function = harness.expressions([source], " ".join("xyz"[: len(CASES[source])]))
    model, args = harness.Function(function), tuple(CASES[source])
    program = harness.export_program(model, args, door, {"target": target})
    return program.model_proto, contract.arrays(model(*args))


def run(runner, model, args):
    names = [value.name for value in model.graph.input]
    return runner(model, dict(zip(names, contract.arrays(args), strict=True)))


def problem(source, runner, door, target):
    """How a case differs from eager on a runtime, or None. Raises the runtime's own errors."""
    model, expected = _exported(source, door, target)
    actual = run(runner, model, CASES[source])
    pairs = zip(actual, expected, strict=True)
    return next(filter(None, (contract.difference(*pair, ulp=16) for pair in pairs)), None)
