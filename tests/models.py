"""Small ONNX models, written as text."""

import numpy as np
import onnx.parser


def parse(body, kind="float16", inputs="", shape="n,4"):
    signature = f"g(T[{shape}] x{inputs}) => (T[{shape}] y)"
    text = f'<ir_version: 8, opset_import: ["": 18, "my": 1]> {signature} {body}'
    return onnx.parser.parse_model(text.replace("T[", f"{kind}[").replace("to=T", f"to={TO[kind]}"))


TO = {"float": 1, "float16": 10, "bfloat16": 16}


def number(name, value):
    return f"{name}32 = Constant<value_float={value}>()  {name} = Cast<to=T>({name}32)"


def rms(epsilon):
    return f"""{{ {number("e", epsilon)}  a = Constant<value_ints=[-1]>()  [first] d = Add(x, x)
        [square] s = Mul(d, d)  m = ReduceMean(s, a)  v = Add(m, e)  r = Sqrt(v)
        [divide] y = Div(d, r) }}"""


def masked(value):
    return f"""{{ {number("low", value)}  {number("one", 1.0)}  k = Cast<to=T>(keep)
        h = Sub(one, k)  b = Mul(h, low)  z = Add(x, b)  [soft] y = Softmax(z) }}"""


def rows(scale=1.0, dtype="float16", seed=0):
    return (np.random.default_rng(seed).uniform(0.5, 1, (3, 4)) * scale).astype(dtype)


def parsed(text, opset=17, **weights):
    domains = (
        f', "{name}": 1' for name in ("ai.onnx.ml", "com.microsoft", "my") if f"{name}." in text
    )
    imports = f'["": {opset}{"".join(domains)}]'
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: {imports}> {text}")
    tensors = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    model.graph.initializer.extend(tensors)
    return model


def noise(*shape, seed=0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(size=shape))
