"""What the table does differently for any other target than the default one."""

from __future__ import annotations

import functools

from onnxscript_nanfix.formulas.basics import NAN
from onnxscript_nanfix.ops import signs
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates

PORTABLE = declare(
    "portable",
    "On some other runtimes, relu, maximum, exp, topk and their kin lose a NaN.",
    Witness("torch.relu(x)", {"x": [NAN, -2.0, 3.0]}),
    ulp=4,
    target="portable",
    cases=(
        *(f"x.{name}()" for name in "neg log sqrt rsqrt reciprocal logical_not".split()),
        *(f"(x > 0).logical_{name}(y > 0)" for name in ("and", "or", "xor")),
        *(f"x.{name}({other})" for name in "eq ne lt le gt ge".split() for other in "y1"),
        *(f"x.argmax(-1).{name}(1)" for name in "eq ne lt le gt ge".split()),
        *(
            "x**3",
            "x.abs() ** y",
            "x[0].sign().mm(y[0].sign().T)",
            "x.sign().bmm(y.sign().mT)",
            "x.sign() @ y.sign().mT",
        ),
        *("x.masked_fill(x > y, y.amax())", "x // y", "x.div(2, rounding_mode='floor')"),
    ),
)

# Their stock translation is right, and the table must still guard it.
retraces(
    PORTABLE,
    *"""relu relu6 maximum minimum isnan exp prims::exp topk abs neg ceil
    floor round log sqrt rsqrt reciprocal logical_and logical_or logical_xor logical_not where.self
    masked_fill.Tensor pow.Tensor_Scalar pow.Tensor_Tensor mm bmm matmul""".split(),
    *(f"{name}.{other}" for name in "eq ne lt le gt ge".split() for other in ("Tensor", "Scalar")),
)

# The faster form of a floor division needs float64, which some runtimes compute in float32.
translates(PORTABLE, "floor_divide", "floor_divide.Scalar")(
    functools.partial(signs.aten_floor_divide, wide=False)
)
translates(PORTABLE, "div.Tensor_mode", "div.Scalar_mode")(
    functools.partial(signs.aten_div_mode, wide=False)
)
