"""The elementwise functions, each with its fix and its true value."""

import dataclasses
from collections.abc import Callable

import mpmath

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.runtimes.onnxruntime import CUDA

# On CUDA these magnify the error of the GPU's own Exp to 5.9 ULP. docs/operators.md says so.
_MAGNIFYING_EXP = ("torch.expm1(x)", "F.elu(x)")
mp = mpmath.MPContext()
mp.dps = 30


@dataclasses.dataclass(frozen=True)
class Function:
    fix: str
    call: str
    true: Callable
    # Where the function crosses zero at a point that its formula can't single out, the error is
    # counted in ULP of max(|result|, 1). This says for which arguments.
    absolute: Callable | None = None
    # The dtypes in which the fix changes the graph.
    dtypes: tuple = ("float16", "float32", "float64")

    @property
    def declaration(self):
        return next(fix for fix in nanfix.fixes() if fix.name == self.fix)

    def budget(self, dtype, provider=None):
        if (provider, dtype) == (CUDA, "float32") and self.call in _MAGNIFYING_EXP:
            return 6
        # A float16 result is computed in float32 and rounded once.
        return 1 if dtype == "float16" else self.declaration.budget_ulp

    @property
    def arity(self):
        return 2 if ", y" in self.call else 1


def _within(limit, function):
    """mpmath is slow on huge arguments, and beyond the limit no float can tell the difference."""
    return lambda x: function(max(-limit, min(limit, x)))


def _erfcx(x):
    if x > 1e6:
        return (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi))
    x = max(x, -30)
    with mp.extradps(15):
        return mp.exp(x * x) * mp.erfc(x)


def _log_ndtr(x):
    if x < 0:
        return mp.log(_erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2
    return mp.log1p(-mp.erfc(min(x, 40) / mp.sqrt(2)) / 2)


def _ndtri(p):
    if p > 0.5:
        return -_ndtri(1 - p)
    if p <= 0 or p == 0.5:
        return -mp.inf if p == 0 else mp.nan if p < 0 else mp.zero
    # Newton's method on log(ndtr), which is concave, from the left.
    x = -mp.sqrt(-2 * mp.log(p))
    while True:
        log_cdf = mp.log(mp.ncdf(x))
        step = (log_cdf - mp.log(p)) * mp.exp(log_cdf) / mp.npdf(x)
        x -= step
        if abs(step) < 1e-11 * abs(x):
            return x


def _erfinv(x):
    if abs(x) < 1e-10:
        return x * mp.sqrt(mp.pi) / 2
    return _ndtri((1 - abs(x)) / 2) / mp.sqrt(2) * -mp.sign(x)


def _bessel(order, scaled):
    def true(x):
        size = abs(x)
        if size > 1e12:
            flat = (1 - (4 * order**2 - 1) / (8 * size)) / mp.sqrt(2 * mp.pi * size)
        else:
            flat = mp.besseli(order, size) * mp.exp(-size)
        return flat * (1 if scaled else mp.exp(min(size, 1000))) * (mp.sign(x) if order else 1)

    return true


def _softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-min(abs(x), 800)))


def _digamma(x):
    return mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)


def _elu(alpha, scale=1, input_scale=1):
    return lambda x: scale * (x if x > 0 else alpha * mp.expm1(max(x * input_scale, -800)))


def _negative(x):
    return x < 0


def _always(*_):
    return True


_sigmoid = _within(800, lambda x: 1 / (1 + mp.exp(-x)))
_SELU = (mp.mpf("1.6732632423543772848170429916717"), mp.mpf("1.0507009873554804934193349852946"))
# Eager has no float16 kernel for these.
_WIDE = {"dtypes": ("float32", "float64")}
_DOUBLE = {"dtypes": ("float64",)}


def _float64(name, true):
    return Function("float64_functions", f"torch.{name}(x)", true, **_DOUBLE)


def _activation(call, true, absolute=None):
    return Function("float64_activations", call, true, absolute, **_DOUBLE)


FUNCTIONS = {
    "log1p": Function("log1p", "torch.log1p(x)", mp.log1p),
    "expm1": Function("expm1", "torch.expm1(x)", _within(800, mp.expm1)),
    "logsigmoid": Function("logsigmoid", "F.logsigmoid(x)", lambda x: -_softplus(-x)),
    "logit": Function("logit", "torch.logit(x)", lambda x: mp.log(x / (1 - x))),
    "log2": Function("log_base", "torch.log2(x)", lambda x: mp.log(x, 2)),
    "log10": Function("log_base", "torch.log10(x)", mp.log10),
    "xlogy": Function("xlogy", "torch.xlogy(x, y)", lambda x, y: x * mp.log(y)),
    "xlog1py": Function("xlogy", "torch.special.xlog1py(x, y)", lambda x, y: x * mp.log1p(y)),
    "logaddexp": Function(
        "logaddexp",
        "torch.logaddexp(x, y)",
        lambda x, y: max(x, y) + _softplus(-abs(x - y)),
        _always,
    ),
    "logaddexp2": Function(
        "logaddexp",
        "torch.logaddexp2(x, y)",
        lambda x, y: max(x, y) + _softplus(-abs(x - y) * mp.ln2) / mp.ln2,
        _always,
    ),
    "atan2": Function("atan2", "torch.atan2(x, y)", mp.atan2),
    "hypot": Function("hypot", "torch.hypot(x, y)", mp.hypot),
    "erfc": Function("erfc", "torch.erfc(x)", _within(30, mp.erfc)),
    "erfcx": Function("erfc", "torch.special.erfcx(x)", _erfcx, **_WIDE),
    "log_ndtr": Function("erfc", "torch.special.log_ndtr(x)", _log_ndtr, **_WIDE),
    "erfinv": Function("erfinv", "torch.erfinv(x)", _erfinv),
    "ndtri": Function("erfinv", "torch.special.ndtri(x)", _ndtri, **_WIDE),
    "lgamma": Function("gamma", "torch.lgamma(x)", lambda x: mp.re(mp.loggamma(x)), _negative),
    "digamma": Function("gamma", "torch.digamma(x)", _digamma, _negative),
    **{
        name: Function("bessel", f"torch.special.{name}(x)", _bessel(int(name[1]), "e" in name))
        for name in ("i0", "i0e", "i1", "i1e")
    },
    "elu": Function("elu", "F.elu(x)", _elu(1)),
    "selu": Function("elu", "F.selu(x)", _elu(*_SELU)),
    "celu": Function("elu", "F.celu(x, 0.3)", _elu(mp.mpf(0.3), 1, 1 / mp.mpf(0.3))),
    "sigmoid": Function("sigmoid", "torch.sigmoid(x)", _sigmoid),
    **{
        name: _float64(name, getattr(mp, name))
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "sin", "tan")
    },
    **{name: _float64(name, _within(800, getattr(mp, name))) for name in ("cosh", "sinh", "tanh")},
    "erf": _float64("erf", _within(30, mp.erf)),
    "deg2rad": _float64("deg2rad", mp.radians),
    "rad2deg": _float64("rad2deg", mp.degrees),
    "sinc": Function("float64_functions", "torch.sinc(x)", mp.sincpi, lambda x: abs(x) > 0.5),
    "softplus": _activation("F.softplus(x)", lambda x: x if x > 20 else _softplus(x)),
    "silu": _activation("F.silu(x)", lambda x: x * _sigmoid(x), lambda x: x < -700),
    "mish": _activation("F.mish(x)", lambda x: x * mp.tanh(_softplus(x)), lambda x: x < -700),
    # Eager, too, loses the left tail to 1 + erf(x).
    "gelu": _activation("F.gelu(x)", lambda x: x * _within(40, mp.ncdf)(x), _negative),
    "leaky_relu": _activation("F.leaky_relu(x, 0.1)", lambda x: x if x > 0 else x * 0.1),
    "hardsigmoid": _activation("F.hardsigmoid(x)", lambda x: min(max(x + 3, 0), 6) / 6),
    "hardswish": _activation("F.hardswish(x)", lambda x: x * min(max(x + 3, 0), 6) / 6),
}
