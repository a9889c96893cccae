"""Which operators are audited, and on what inputs."""

import dataclasses
import functools
import itertools
import re

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import ModuleInfo, module_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from e2e.contract import INF, NAN
from e2e.harness import specials
from onnxscript_nanfix.capture import inputs

# Two are no dtypes: "dynamic" runs float32 at other sizes, and "layers" has torch's modules.
DTYPES = "float32 float16 float64 int64 int32 uint8 bool complex64 dynamic layers".split()
SAMPLES_PER_OPERATOR = 4
MAX_ELEMENTS = 20_000

LEFT_OUT = {
    "random": r"rand.*|bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal.*"
    r"|uniform|nn\.functional\.(.*dropout.*|rrelu|fractional_max_pool.*)",
    "sparse": r"sparse\..*|to_sparse",
    "complex, in another width": r"c(double|float|half)|complex|polar|view_as_complex",
    "matrix factorisation": r"cholesky.*|geqrf|logdet|lu.*|matrix_exp|ormqr|pca_lowrank|pinverse|qr"
    r"|svd.*|triangular_solve|linalg\.(?!cross|diagonal|multi_dot|norm|vander|vec).*",
    "uninitialised memory": r"(new_)?empty.*|resize_.*",
    "GPU only, or no NumPy dtype": r"jiterator.*|bmm\.triton.*|bfloat16",
}
_SPECTRA = re.compile(r"fft\..*|stft")
_ODD_LAYERS = re.compile("Lazy|Fractional")


@functools.cache
def operators():
    left_out = re.compile("|".join(LEFT_OUT.values()))
    found = {info.full_name: info for info in op_db if not left_out.fullmatch(info.full_name)}
    return found | {info.name: info for info in module_db if not _ODD_LAYERS.search(info.name)}


def dtypes_of(name):
    info = operators()[name]
    if isinstance(info, ModuleInfo):
        return ["layers"]
    chosen = ["complex64"] if _SPECTRA.fullmatch(name) else DTYPES[:-1]
    return [each for each in chosen if info.supports_dtype(_torch_dtype(each), "cpu")]


def _torch_dtype(name):
    return getattr(torch, name, torch.float32)


@dataclasses.dataclass
class Sample:
    """One call. Its tensors are the model's inputs; its other arguments are constants."""

    operator: object
    arguments: tuple
    is_grid: bool = False

    @property
    def tensors(self):
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if torch.is_tensor(leaf)]

    def __call__(self, *tensors):
        given = iter(tensors)
        # Cloned, since some operators write to their arguments.
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda _: next(given).clone(), self.arguments
        )
        return [torch.as_tensor(each) for each in _leaves(self.operator(*args, **kwargs))]

    def variants(self):
        """The inputs as they are, then with edge values planted, each with a label."""
        tensors = self.tensors
        yield "grid" if self.is_grid else "ordinary", tensors
        floats = [i for i, each in enumerate(tensors) if each.is_floating_point() and each.numel()]
        for index in [] if self.is_grid else floats[:3]:
            for label, planted in _planted(tensors[index]):
                yield (
                    f"{label} in argument {index}",
                    [*tensors[:index], planted, *tensors[index + 1 :]],
                )

    def resized(self, axes):
        """The inputs as they are, then with these axes of each of them at other lengths."""
        yield "ordinary", self.tensors
        for label, length in _LENGTHS.items() if any(axes) else ():
            yield (
                label,
                [_resized(x, own, length) for x, own in zip(self.tensors, axes, strict=True)],
            )


_LENGTHS = {
    "one longer": lambda n: n + (n > 1),
    "twice as long": lambda n: n * 2 if n > 1 else n,
    "one shorter": lambda n: n - (n > 1),
    "length 1": lambda n: min(n, 1),
}


def _resized(x, axes, length):
    # Given offsets that fall, embedding_bag returns uninitialised memory.
    rises = x.dtype == torch.int64 and x.dim() == 1 and torch.equal(x, x.sort().values)
    for axis in axes if x.numel() else ():
        x = inputs.resized(x, axis, length(x.shape[axis]), blend=x.is_floating_point())
    return x.sort().values if rises else x


def _leaves(result):
    return [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]


def _planted(tensor):
    for value in (NAN, INF, -INF, 0.0):
        one = tensor.clone()
        one.view(-1)[tensor.numel() // 2] = value
        yield f"{value}", one
        yield f"all {value}", torch.full_like(tensor, value)
    yield "times 30", tensor * 30


def _plain(tensor):
    return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)


class _RefuseDropout(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "bernoulli" in func.name():
            raise ValueError("the sample is random")
        return func(*args, **(kwargs or {}))


def _eager_accepts(sample):
    try:
        with _RefuseDropout():
            return bool(sample(*sample.tensors))
    except Exception:
        return False


def _calls(info, dtype):
    if not isinstance(info, ModuleInfo):
        return ((info.op, ((s.input, *s.args), s.kwargs)) for s in info.sample_inputs("cpu", dtype))
    given = info.module_inputs_func(info, "cpu", dtype, requires_grad=False, training=False)
    made = ((each.constructor_input, each.forward_input) for each in given if each.forward_input)
    return ((info.module_cls(*c.args, **c.kwargs).eval(), (f.args, f.kwargs)) for c, f in made)


def samples_of(name, dtype):
    """Evenly spaced OpInfo samples, and for an elementwise operator the grid of special values."""
    info, is_resized, dtype = operators()[name], dtype == "dynamic", _torch_dtype(dtype)
    torch.manual_seed(0)
    candidates = [
        Sample(function, pytree.tree_map_only(torch.Tensor, _plain, arguments))
        for function, arguments in itertools.islice(_calls(info, dtype), 200)
    ]
    small = [each for each in candidates if sum(map(torch.numel, each.tensors)) <= MAX_ELEMENTS]
    usable = list(filter(_eager_accepts, small or candidates[:1]))
    last, count = len(usable) - 1, SAMPLES_PER_OPERATOR
    chosen = [
        usable[i] for i in sorted({round(last * k / (count - 1)) for k in range(count)}) if usable
    ]

    if chosen and isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo):
        # Copied: the exporter takes one tensor that is given twice for one input.
        args, kwargs = pytree.tree_map_only(torch.Tensor, _plain, chosen[0].arguments)
        values = specials(dtype)
        if "_polynomial_" in name and not dtype.is_floating_point:
            # The largest integers would be degrees, and a recurrence takes a step for each.
            values = values[values.long().abs() <= 1000]
        elif "_polynomial_" in name and is_resized:
            # Resizing blends the largest floats into degrees of 1e18, at which eager never ends.
            values = values[(values.abs() <= 1000) | ~values.isfinite()]
        grid = [values]
        if isinstance(info, BinaryUfuncInfo):
            grid = map(_plain, torch.meshgrid(values, values, indexing="ij"))
        grid = tuple(grid)
        chosen.append(Sample(info.op, ((*grid, *args[len(grid) :]), kwargs), is_grid=True))
    return [sample for sample in chosen if _eager_accepts(sample)]
