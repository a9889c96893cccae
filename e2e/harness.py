"""Export a function once, then run it on many inputs."""

import functools
import gc
import logging
import typing

import onnx
import onnxruntime
import torch
import torch._export.utils
import torch.ao.quantization.fx._decomposed  # Defines the operators of quantized_decomposed.
from torch.onnx._internal._lazy_import import onnxscript_apis
from torch.onnx._internal.exporter import _schemas

import onnxscript_nanfix as nanfix
from e2e import contract
from onnxscript_nanfix.graphs.typing import flattened, has_halves
from onnxscript_nanfix.ops import _binding
from onnxscript_nanfix.runtimes import onnxruntime as runner

DOORS = ("table", "export")
# By provider, unless it is the default one. `--target` adds to it.
TARGETS = {runner.WEBGPU: "webgpu"}
_LEVELS = {
    "off": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "on": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


@functools.cache
def speed_up_exports():
    """Compute once what the exporter computes anew on every call, which is most of its time."""
    for module, name in (
        (onnxscript_apis, "get_torchlib_ops"),
        (torch._export.utils, "_materialize_cpp_cia_ops"),
    ):
        setattr(module, name, functools.cache(getattr(module, name)))
    signature_of, signatures = _schemas.op_signature_from_function, {}

    def cached_signature(function, *names, **options):
        # The entries of our table are new closures each time, all of one function.
        is_entry = getattr(function, "__module__", None) == _binding.__name__
        key = (function.__code__ if is_entry else function, names, *options.items())
        if key not in signatures:
            signatures[key] = signature_of(function, *names, **options)
        return signatures[key]

    _schemas.op_signature_from_function = cached_signature
    # For annotations that torch evaluates 11,000 times in an export. This class caches them.
    torch._ops.Callable = typing.Callable
    # A full collection walks all of torch, and by default one comes with every few exports.
    gc.set_threshold(100_000)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.set_num_threads(1)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args):
        return self.function(*args)


def export_program(model, args, door, fixes=None, **options):
    """Export through a door: "stock", "table" (torch's own export with our table) or "export"."""
    fixes = fixes or {}
    if door == "export":
        return nanfix.export(model, args, verbose=False, **fixes, **options)
    table = {"stock": lambda: None, "table": lambda: nanfix.translation_table(**fixes)}[door]()
    return torch.onnx.export(model, args, verbose=False, custom_translation_table=table, **options)


def dynamic_shapes(args):
    """Every axis of a `Function`'s arguments as dynamic."""
    return (tuple(dict.fromkeys(range(arg.dim()), torch.export.Dim.AUTO) for arg in args),)


def open_session(model_bytes, provider, optimizer, threads=1):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = _LEVELS[optimizer]
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    is_16_bit = provider == runner.CUDA and has_halves(
        flattened(onnx.load_from_string(model_bytes))
    )
    return runner.open_session(model_bytes, options, provider, is_16_bit=is_16_bit)


def feeds(session, args):
    names = [each.name for each in session.get_inputs()]
    return dict(zip(names, contract.arrays(args), strict=True))


def run_session(session, args):
    return session.run(None, feeds(session, args))


def is_size_check(error):
    """Whether a runtime stopped at one of the checks that export() puts into a file."""
    return "This model was not exported for" in str(error)


def fixes_for(provider):
    return {"target": TARGETS[provider]} if provider in TARGETS else {}


class Exported:
    """A function or a module, exported and loaded with the runtime's optimizer off and on."""

    def __init__(
        self, function, *args, provider, door="table", dynamic=False, threads=1, **options
    ):
        self.model, self.args, self.door = Function(function), args, door
        if dynamic:
            options["dynamic_shapes"] = dynamic_shapes(args)
        options["fixes"] = fixes_for(provider) | (options.get("fixes") or {})
        self.program = export_program(self.model, args, door, **options)
        model_bytes = self.program.model_proto.SerializeToString()
        self.sessions = {
            level: open_session(model_bytes, provider, level, threads) for level in _LEVELS
        }

    @property
    def op_types(self):
        return [node.op_type for node in self.program.model.graph.all_nodes()]

    def run(self, *args, optimizer="on"):
        return run_session(self.sessions[optimizer], args or self.args)

    def differences(self, *args, **tolerance):
        """Compare with eager on these inputs, or else on the example."""
        args = args or self.args
        result = self.model(*(arg.clone() for arg in args))
        expected = contract.arrays(result)
        assert expected, "nothing to compare"
        named = isinstance(result, dict) and len(result) == len(expected)
        found = []
        for level in _LEVELS:
            actual = self.run(*args, optimizer=level)
            names = result if named else range(len(expected))
            for name, got, wanted in zip(names, actual, expected, strict=True):
                if problem := contract.difference(got, wanted, **tolerance):
                    found.append(f"{self.door}, output {name}, optimizer {level}: {problem}")
        return found

    def check(self, *args, **tolerance):
        found = self.differences(*args, **tolerance)
        assert not found, "\n".join(found)


def expressions(sources, names="x"):
    """A function of the named arguments that gives {source: value}, so a failure names its line."""
    scope = {"torch": torch, "F": torch.nn.functional, "nan": contract.NAN, "inf": contract.INF}
    scope["aten"], scope["prims"] = torch.ops.aten, torch.ops.prims

    def function(*args):
        arguments = dict(zip(names.split(), args, strict=True))
        results = {}
        for source in sources:
            value = eval(source, scope | arguments)
            if isinstance(value, torch.Tensor):
                results[source] = value
            else:
                results |= {f"{source}[{index}]": each for index, each in enumerate(value)}
        return results

    return function


def specials(dtype):
    """The values at which floating-point code goes wrong, and some ordinary ones."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        parts = torch.tensor([0.0, -0.0, 0.5, -1.0, 3.0], dtype=dtype.to_real())
        return torch.complex(*torch.meshgrid(parts, parts, indexing="ij")).flatten()
    if not dtype.is_floating_point:
        # Without 0, by which eager refuses to divide, and which the ordinary samples have.
        positive = [1, 2, 3, 7, 100, torch.iinfo(dtype).max // 3, torch.iinfo(dtype).max]
        return torch.tensor(positive + [-each for each in positive] * dtype.is_signed, dtype=dtype)
    info = torch.finfo(dtype)
    positive = [0.0, info.tiny * 4, 1e-3, 0.1, 0.3, 0.5, 1.0, 1.5, 2.0, 3.0, 7.0, 12.0, 30.0]
    positive += [100.0, 1000.0, info.max**0.5 * 2, info.max, contract.INF]
    return torch.tensor([contract.NAN, *positive, *(-each for each in positive)], dtype=dtype)


def noise(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def witness_of(fix):
    """A fix's witness as a function and its inputs."""
    witness = fix.witness
    inputs = [
        torch.tensor(values, dtype=getattr(torch, witness.dtype))
        if torch.tensor(values).is_floating_point()
        else torch.tensor(values)
        for values in witness.inputs.values()
    ]
    return expressions([witness.expression], " ".join(witness.inputs)), inputs


def load(model, provider="CPUExecutionProvider"):
    """A ModelProto on ONNX Runtime, as a function of its inputs in order."""
    return functools.partial(run_session, open_session(model.SerializeToString(), provider, "on"))
