"""A Hypothesis strategy for programs whose arithmetic is exact, so that a difference is a fault."""

import dataclasses
import math
import types
import warnings

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

DTYPES = "float32 float32 float32 float64 float16 int64 int64 int32 int16 int8 uint8 bool".split()
# The rows and the columns of the example, and of the other runs.
SHAPES = ((4, 6), (3, 9), (7, 2), (1, 5))
# A program is judged at these too, where eager runs it and it stays exact.
MORE_SHAPES = ((5, 5), (2, 1), (1, 1), (6, 12), (0, 3), (308, 2), (42, 42), (1, 130))
# {a} and {b} are earlier values, {d} an axis, {k} a number, {n} a count, {s} a size, {t} a dtype.
STEPS = """
{a} + {b}; {a} - {b}; {a} * {b}; {a} + {k}; {k} - {a}; {a} * {k}; {a} / 2; -{a}; {a}.abs(); {a} ** 2
{a} // {k}; {a} % {k}; {a}.fmod({k}); {a} // ({b}.abs() + 1); {a}.div({k}, rounding_mode='trunc')
{a}.add({b}, alpha=2); {a}.floor(); {a}.ceil(); {a}.round(); {a}.trunc(); {a}.sign(); {a}.relu()
{a} > {b}; {a} <= {k}; {a} == {b}; {a} != {k}; {a}.isnan(); {a}.isinf(); {a}.isfinite(); ~{a}
{a} & {b}; {a} | {b}; {a} ^ {b}; {a}.logical_and({b}); {a}.logical_not(); {a} << {n}; {a} >> {n}
{a}.maximum({b}); {a}.minimum({b}); {a}.clamp({k}, 2); {a}.clamp(min={k}); {a}.clamp(max={b})
torch.where({a} > 0, {a}, {b}); torch.where({a} < 1, {k}, {b}); {a}.masked_fill({b} > 0, {k})
{a}.nan_to_num(0, 8, -8); {a}.nan_to_num(0, 8, 0).abs().clamp(max=99).to({t}); {a}.double()
{a}.bool(); {a}.float(); {a}.sum({d}); {a}.sum({d}, keepdim=True); {a}.sum(); {a}.sign().prod({d})
{a}.amax({d}); {a}.amin({d}, True); {a}.argmax({d}); {a}.min({d})[1]; {a}.any({d}); {a}.all()
{a}.cumsum({d}); {a}.cummax({d})[0]; {a}.sort(dim={d}, stable=True)[1]; {a}.topk(1, {d})[0]
{a}.count_nonzero({d}); {a}.nansum({d}); {a}.sum({d}, True).expand_as({a}); {a} @ {b}.mT
{a}.flip({d}); {a}.roll({n}, {d}); {a}.transpose(0, -1); {a}.flatten(); {a}.unsqueeze({d})
{a}.reshape(-1, {a}.shape[0]); {a}.unsqueeze(0).squeeze(0); {a}[..., ::2]; {a}[1:]; {a}[..., -1]
{a}[..., :{s}]; {a}[-{n}:]; {a}.chunk(2, {d})[0]; {a}.split({n}, {d})[0]; {a}.repeat(2, 1, 1)
{a}.repeat_interleave({n}, {d}); {a}.tril({n} - 2); {a}.triu(); {a}.diagonal()
{a}.narrow({d}, 0, 1); torch.cat([{a}, {b}], {d}); torch.stack([{a}, {b}], {d})
F.pad({a}, ({n}, 0), value={k}); F.pad({a}, (0, -{a}.shape[-1] % 4))
F.pad({a}[None], (1, 1), mode='replicate'); F.pad({a}[None], (1, 0), mode='circular'); {a}[{b} > 0]
{a}.gather({d}, {a}.argmin({d}, True)); {a}.index_select({d}, torch.arange({a}.shape[{d}]) // 2)
{a}.scatter_add({d}, ({a} * 0 > 1).long(), {a}); {a} + {s}; {a} * {s}; {a} < {s}
{a}.new_full((2,), {s}); torch.arange({a}.shape[-1]) - {s}; torch.zeros_like({a})
{a}.new_ones({a}.shape[-1]); F.max_pool1d({a}[None], 2, ceil_mode=True)
F.avg_pool1d({a}[None], 2, ceil_mode=True); F.interpolate({a}[None], scale_factor=1.5)
{v} = {a}.clone()@{v}[..., 0] = {k}; {v} = {a}.clone()@{v}[1:] += {k}
{v} = {a}.clone()@{v}.mul_({b}); {v} = {a}.clone()@{v}[{b} > 0] = {k}
{v} = {a}.clone()@{v}[..., ::2] = {b}[..., :1]; {v} = {a}.clone()@{v}.transpose(0, -1)[0].zero_()
{v} = {a}.clone()@{v}.clamp_(min={k}); {a}.squeeze({d}).sum()
{v} = {a}.clone()@{v}.copy_({b}[..., :1])
"""
# `m` is the model. It has 13 layers, two buffers and a helper object. {c} is a condition.
OF_THE_MODEL = """
m.layers({a}); m.layers({a}.clamp(-1, 1) if {c} else {a}.clamp(-9, 9)); {a} + m.first - m.second
m.first = (m.first + {a}.bool().sum()) % 4@{v} = m.first * 2
m.second, m.first = m.first, {a}.bool().sum() % 3@{v} = m.second + 1
{v} = m.second + 1@m.second.add_(1) if {c} else None
m.helper.calls += 1@{v} = {a} * m.helper.calls
m.helper.seen.append({c})@{v} = {a} + len(m.helper.seen)
"""
OF_THE_MODEL = [
    each.strip() for line in OF_THE_MODEL.strip().splitlines() for each in line.split(";")
]
STEPS = [each.strip() for line in STEPS.strip().splitlines() for each in line.split(";")]
SIZES = """N; -(-N // 4); (N - 7) // 2; (5 - N) % 3; N % -4; max(N, 5); min(N, 3); N ** 2 // 8
N / 4; math.ceil(N / 4); math.floor(N * 1.3); round(N / 2)
torch.sym_int(N * -0.7); abs(N - 5); 9 // -(N + 1)"""
SIZES = [each.strip() for line in SIZES.splitlines() for each in line.split(";")]
# N and M are the lengths of two axes.
CONDITIONS = """N > 5; N <= 3; N >= 8; 2 < N < 7; N == 4; N != 6; N % 2; N % 3 == 0; N % 4 > 1
N == M; N < M; N + 2 >= M; N * M > 24; N == 1; N > 1; N == 0; N; N == 1 and M > 3; N // 2 > M
N > 300 and N % 7 == 0; (N // 14) * (M // 14) == 9 and N == M; N == 1 and M > 100
N > 40 or M % 5 == 0; N * M == 616"""
CONDITIONS = [each.strip() for line in CONDITIONS.splitlines() for each in line.split(";")]
BRANCHES = 2


class Layer(torch.nn.Module):
    """It keeps every dtype and value."""

    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, x):
        return x * self.gate.to(x.dtype)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layers = function, torch.nn.Sequential(*(Layer() for _ in range(13)))
        self.register_buffer("first", torch.tensor(1))
        self.register_buffer("second", torch.tensor(2))
        self.reset_helper()
        self.eval()

    def reset_helper(self):
        self.helper = types.SimpleNamespace(calls=0, seen=[])

    def forward(self, *args):
        return self.function(self, *args)


@dataclasses.dataclass(frozen=True)
class Program:
    dtypes: tuple
    plants: bool
    lines: tuple
    # Whether the example has one tensor for both inputs, if their dtypes are the same.
    repeats: bool = False

    def example(self):
        x, y = self.inputs(SHAPES[0])
        return (x, x) if self.repeats and x.dtype == y.dtype else (x, y)

    def inputs(self, shape):
        generator, found = torch.Generator().manual_seed(sum(shape)), []
        for name in self.dtypes:
            dtype, x = getattr(torch, name), torch.randint(-6, 7, shape, generator=generator)
            x = (x / 2 if dtype.is_floating_point else x if dtype.is_signed else x.relu()).to(dtype)
            plants = self.plants and dtype.is_floating_point and x.numel() > 0
            for value in (math.nan, math.inf, -math.inf) * plants:
                x.view(-1)[torch.randint(x.numel(), (), generator=generator)] = value
            found.append(x)
        return tuple(found)

    def shapes(self):
        return [*SHAPES, *(each for each in MORE_SHAPES if _kinds(self, [each], every=True))]

    def __repr__(self):
        return f"Program({self.dtypes}, {self.plants}, {self.lines}, {self.repeats})"

    def model(self):
        """Gives every value that the program computes."""
        results = dict.fromkeys(line.split(" = ")[0] for line in self.lines if line[0] == "v")
        names = ", ".join(name for name in results if name.isidentifier())
        body = "".join(f"    {line}\n" for line in self.lines)
        scope = {"torch": torch, "F": F, "math": math}
        exec(f"def program(m, x, y):\n{body}    return ({names},)", scope)
        return Model(scope["program"])


def _is_exact(x):
    """Whether every dtype holds these values, and their sums and products."""
    finite = x[x.isfinite()].double()
    limit = 128 if x.is_floating_point() else 2**15
    return x.numel() < 2000 and bool(((finite * 4).frac().eq(0) & (finite.abs() <= limit)).all())


def _kinds(program, shapes=SHAPES, *, every=False):
    """The dtype and rank of the last value at each shape, or None unless it runs and is exact."""
    try:
        with warnings.catch_warnings(action="ignore"):
            results = [program.model()(*program.inputs(each)) for each in shapes]
    except (
        ArithmeticError,
        RuntimeError,
        IndexError,
        TypeError,
        ValueError,
        AssertionError,
        NameError,
        SyntaxError,
    ):
        return None
    if not all(_is_exact(x) for values in results for x in (values if every else values[-1:])):
        return None
    return [(values[-1].dtype, values[-1].ndim) for values in results]


def runs(program):
    return _kinds(program) is not None


def _condition(pick):
    axes = pick([("x.shape[0]", "y.shape[1]"), ("x.shape[1]", "x.shape[0]")])
    return pick(CONDITIONS).replace("N", axes[0]).replace("M", axes[1])


def _step(pick, name, values):
    """The lines of one step."""
    step = pick(OF_THE_MODEL if pick(range(10)) == 9 else STEPS)
    fields = {
        "a": lambda: pick(values[::-1]),
        "b": lambda: pick(values),
        "c": lambda: f"bool({_condition(pick)})",
        "d": lambda: pick([-1, 0, 1]),
        "k": lambda: pick([2, -3, 1, 0.5, -1.5]),
        "n": lambda: pick([1, 2, 3]),
        "s": lambda: f"({pick(SIZES).replace('N', pick(['x.shape[0]', 'y.shape[1]']))})",
        "t": lambda: f"torch.{pick(DTYPES)}",
    }
    text = step.format(v=name, **{k: make() for k, make in fields.items() if f"{{{k}}}" in step})
    return text.split("@", 1) if "{v}" in step else [f"{name} = {text}"]


def _longer(program, lines):
    return dataclasses.replace(program, lines=(*program.lines, *lines))


def _branch(pick, program, line, values):
    """A step with another for its alternative. Both give one dtype and rank, as a file must."""
    name, _, first = line.partition(" = ")
    kinds = _kinds(_longer(program, [line]))
    for _ in range(12):
        other = _step(pick, name, values)
        if len(other) == 1 and _kinds(_longer(program, other)) == kinds:
            condition = _condition(pick)
            return f"{name} = ({first}) if {condition} else ({other[0].partition(' = ')[2]})"
    return line


def build(pick, steps=8):
    """A program, with each choice made by `pick`. A step that eager rejects is drawn again."""
    first, repeats, values = pick(DTYPES), pick(range(5)) == 4, ["x", "y"]
    dtypes = first, first if repeats else pick(DTYPES)
    program = Program(dtypes, pick([False, True]), (), repeats)
    branching = [pick(range(steps)) for _ in range(BRANCHES)]
    for _ in range(steps * 3):
        number = len(values) - 2
        lines = _step(pick, f"v{number}", values)
        if not runs(_longer(program, lines)):
            continue
        if number in branching and len(lines) == 1:
            lines = [_branch(pick, program, lines[0], values)]
        program, values = _longer(program, lines), [*values, f"v{number}"]
        if number + 1 == steps:
            break
    return program if program.lines else dataclasses.replace(program, lines=("v0 = x.clone()",))


@st.composite
def programs(draw):
    return build(lambda choices: draw(st.sampled_from(choices)))
