"""Export one operator's samples and compare them with eager."""

import itertools

import numpy as np
import torch

from e2e import contract, harness
from e2e.audit.samples import samples_of
from e2e.audit.unguarded import unguarded
from onnxscript_nanfix.capture import eager_kernels
from onnxscript_nanfix.capture.calls import intercepting, packet_name
from onnxscript_nanfix.checking import ties

# Relative to the element plus the output's scale. ULP budgets are checked in test_accuracy.py.
TOLERANCE = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}
# See `T r;` in ATen/native/Math.h, and compare ATEN_CPU_CAPABILITY=default with avx2.
_POLYNOMIALS = (
    "Eager returns uninitialised memory for a NaN, and after an overflow an infinity or NaN "
    "by whether its kernel fuses a product and a sum. We give NaN"
)
_WIDER = {torch.float16: torch.float64, torch.float32: torch.float64, torch.cfloat: torch.cdouble}


def difference(actual, expected, precise, elementwise):
    """How an output differs from eager's, or None. `precise` is eager's result in float64."""
    if actual.dtype.kind != "f" or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return contract.difference(actual, expected)
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(wanted)
    scale = 1.0 if elementwise else np.abs(wanted[finite]).max(initial=1.0)
    with np.errstate(all="ignore"):
        tolerance = TOLERANCE[actual.dtype.name]
        close = np.abs(got - wanted) <= tolerance * np.abs(wanted) + tolerance * scale
        if precise is not None and precise.shape == got.shape:
            # Being closer to the true value than eager is no fault.
            close |= np.abs(got - precise) <= np.abs(wanted - precise)
    return contract.difference(np.where(finite & close, expected, actual), expected)


def _eager(sample, tensors):
    try:
        return contract.arrays(sample(*tensors))
    except Exception:
        return None


def _compare(sample, tensors, actual, expected):
    if len(actual) != len(expected):
        return f"{len(actual)} outputs, not {len(expected)}"
    widened = [each.to(_WIDER.get(each.dtype, each.dtype)) for each in tensors]
    precise = _eager(sample, widened) or [None] * len(expected)
    problems = map(difference, actual, expected, precise, itertools.repeat(sample.is_grid))
    return next(filter(None, problems), None)


def _without_ties(sample, tensors, actual, expected):
    """The outputs, with eager's indices where ours differ only in the order of equal elements."""
    actual = list(actual)

    def record(operator, args, kwargs):
        result = operator(*args, **kwargs)
        if packet_name(operator) in ties.RANKINGS and isinstance(result, tuple):
            indices = result[1].numpy()
            for position, (ours, eagers) in enumerate(zip(actual, expected, strict=False)):
                if np.array_equal(eagers, indices) and ties.differ_only_in_ties(
                    operator, args, kwargs, ours, indices
                ):
                    actual[position] = indices
        return result

    with intercepting(record):
        _eager(sample, tensors)
    return actual


def _is_beyond_a_polynomial(sample, tensors, actual, expected):
    """Whether eager's answer is ours, except at a NaN and where its recurrence has overflowed."""
    if "_polynomial_" not in getattr(sample.operator, "__name__", ""):
        return False
    ours, eagers = actual[0], expected[0]
    is_open = np.isnan(ours) & (tensors[0].isnan().numpy() | np.isinf(eagers))
    return not _compare(sample, tensors, [np.where(is_open, eagers, ours)], expected)


def outcome(sample, tensors, actual, expected):
    """None if the outputs are eager's. Else "unspecified" or "differs", with the reason."""
    if not (problem := _compare(sample, tensors, actual, expected)):
        return None
    if not _compare(sample, tensors, _without_ties(sample, tensors, actual, expected), expected):
        return "unspecified", "The order of equal elements"
    if _is_beyond_a_polynomial(sample, tensors, actual, expected):
        return "unspecified", _POLYNOMIALS
    with eager_kernels.plain():
        plain = _eager(sample, tensors)
    shapes = [[np.shape(each) for each in outputs or ()] for outputs in (actual, expected, plain)]
    if shapes[0] == shapes[1] == shapes[2]:
        # Each element may follow either kernel. The nearer of the two is the one to compare with.
        with np.errstate(all="ignore"):
            nearer = [
                np.where(_distance(a, p) < _distance(a, e), p, e)
                for a, e, p in zip(actual, expected, plain, strict=True)
            ]
        if not _compare(sample, tensors, actual, nearer):
            return "unspecified", "Eager's plain kernels give another answer, which is ours"
    return "differs", problem


def _distance(a, b):
    same = (a == b) | ((a != a) & (b != b))
    return np.where(same, 0, np.nan_to_num(np.abs(a * 1.0 - b * 1.0), nan=np.inf, posinf=np.inf))


def _cause(error):
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def empty_result():
    counts = {"compared": 0, "dynamic axes": 0}
    return counts | {"differs": {}, "unspecified": {}, "refuses": {}, "fails": {}, "unguarded": []}


def _dynamic_shapes(args):
    """torch.export fails on an empty example with dynamic axes."""
    axes = harness.dynamic_shapes(args)[0]
    return (tuple(each if x.numel() else None for each, x in zip(axes, args, strict=True)),)


def varied_axes(example, tensors):
    """The axes that have another length, other than the 1 that broadcasts to a fixed one."""
    return {
        (position, axis)
        for position, (before, after) in enumerate(zip(example, tensors, strict=True))
        for axis, length in enumerate(after.shape)
        if length not in (1, before.shape[axis])
    }


def _judge_together(samples, door, target, provider, dynamic):
    """One export for all the samples. Raises if it can't be exported, loaded or run."""
    examples = {number: sample.tensors for number, sample in samples.items()}

    def run_all(*tensors):
        given = iter(tensors)
        return [each(*[next(given) for _ in each.tensors]) for each in samples.values()]

    def flat(inputs):
        return tuple(itertools.chain.from_iterable(inputs.values()))

    whole, args = harness.Function(run_all), flat(examples)
    whole.layers = torch.nn.ModuleList(
        s.operator for s in samples.values() if isinstance(s.operator, torch.nn.Module)
    )
    shapes = _dynamic_shapes(args) if dynamic and args else None
    program = harness.export_program(whole, args, door, {"target": target}, dynamic_shapes=shapes)
    inputs = iter(program.model.graph.inputs)
    model = program.model_proto.SerializeToString()
    sessions = [harness.open_session(model, provider, level) for level in ("off", "on")]
    counts = [len(each(*each.tensors)) for each in samples.values()]
    starts = dict(zip(samples, itertools.accumulate([0, *counts]), strict=False))

    result = empty_result()
    result["unguarded"] = unguarded(program.model_proto, target) if door == "export" else []
    for (number, sample), count in zip(samples.items(), counts, strict=True):
        shapes = [next(inputs).shape for _ in sample.tensors]
        axes = [[axis for axis in range(len(each)) if each.is_dynamic(axis)] for each in shapes]
        varied = set()
        for label, tensors in sample.resized(axes) if dynamic else sample.variants():
            if (expected := _eager(sample, tensors)) is None:
                continue
            is_resized, found = dynamic and label != "ordinary", None
            varied |= varied_axes(sample.tensors, tensors)
            for session in sessions:
                try:
                    outputs = harness.run_session(session, flat(examples | {number: tensors}))
                    actual = outputs[starts[number] : starts[number] + count]
                    found = outcome(sample, tensors, actual, expected) or found
                except Exception as error:
                    if not is_resized:
                        raise
                    found = "differs", _cause(error)
                    if harness.is_size_check(error):
                        if len(samples) > 1:
                            raise  # The other samples may have used up the paths.
                        found = "refuses", _cause(error)
            result["compared"] += 1
            if found:
                result[found[0]][f"sample {number}, {label}"] = found[1]
        result["dynamic axes"] += len(varied)
    return result


def _have_many_axes(samples):
    """The ways in which the axes of such samples can relate would multiply in one export."""
    axes = sum(x.ndim for each in samples for x in each.tensors)
    return axes > 36 or any(len(each.tensors) > 8 for each in samples)


def judge(name, dtype, door, target, provider):
    """How many cases were compared, the cases that differ, and the samples that gave no answer."""
    torch.set_grad_enabled(False)
    samples = dict(enumerate(samples_of(name, dtype)))
    result = empty_result()
    # An export costs far more than a sample, so samples go alone only after a failure.
    pending = [samples] if samples else []
    if dtype == "dynamic" and _have_many_axes(samples.values()):
        pending = [{number: sample} for number, sample in samples.items()]
    while pending:
        group = pending.pop(0)
        try:
            part = _judge_together(group, door, target, provider, dtype == "dynamic")
        except Exception as error:
            if len(group) > 1:
                pending += [{number: sample} for number, sample in group.items()]
            else:
                result["fails"][f"sample {next(iter(group))}"] = _cause(error)
        else:
            result["compared"] += part["compared"]
            result["dynamic axes"] += part["dynamic axes"]
            result["unguarded"] += part["unguarded"]
            for kind in ("differs", "unspecified", "refuses"):
                result[kind] |= part[kind]
    return result


def verdict(result):
    if result["differs"]:
        return "differs"
    if result["fails"] or not result["compared"]:
        return "fails"
    return "refuses" if result["refuses"] else "agrees"


def lost_axes(stock, fixed):
    """How many axes we declare fixed, although the stock export is right at other sizes."""
    is_right = verdict(stock) == "agrees" and not stock["unspecified"]
    return max(stock["dynamic axes"] - fixed["dynamic axes"], 0) if is_right else 0


def harms(stock, fixed, kinds=("differs", "fails")):
    """The cases that the stock export gets right and ours doesn't."""
    return {
        case: problem
        for kind in kinds
        for case, problem in fixed[kind].items()
        if stock["compared"]
        and case not in stock["differs"]
        and case.partition(",")[0] not in stock["fails"]
    }
