"""A Hypothesis strategy for programs whose arithmetic is exact, so that a difference is a fault."""

import dataclasses
import math
import warnings

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

DTYPES = "float32 float32 float32 float64 float16 int64 int64 int32 int16 int8 uint8 bool".split()
# The rows and the columns of the example, and of the other runs.
SHAPES = ((4, 6), (3, 9), (7, 2), (1, 5))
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
{v} = {a}.clone()@{v}.clamp_(min={k})
"""
STEPS = [each.strip() for line in STEPS.strip().splitlines() for each in line.split(";")]
SIZES = """N; -(-N // 4); (N - 7) // 2; (5 - N) % 3; N % -4; max(N, 5); min(N, 3); N ** 2 // 8
N / 4; math.ceil(N / 4); math.floor(N * 1.3); round(N / 2)
torch.sym_int(N * -0.7); abs(N - 5); 9 // -(N + 1)"""
SIZES = [each.strip() for line in SIZES.splitlines() for each in line.split(";")]


@dataclasses.dataclass(frozen=True)
class Program:
    dtypes: tuple
    plants: bool
    lines: tuple

    def inputs(self, shape):
        generator, found = torch.Generator().manual_seed(sum(shape)), []
        for name in self.dtypes:
            dtype, x = getattr(torch, name), torch.randint(-6, 7, shape, generator=generator)
            x = (x / 2 if dtype.is_floating_point else x if dtype.is_signed else x.relu()).to(dtype)
            for value in (math.nan, math.inf, -math.inf) * (
                self.plants and dtype.is_floating_point
            ):
                x.view(-1)[torch.randint(x.numel(), (), generator=generator)] = value
            found.append(x)
        return tuple(found)

    def __repr__(self):
        return f"Program({self.dtypes}, {self.plants}, {self.lines})"

    def function(self):
        """Gives every value that the program computes."""
        results = dict.fromkeys(line.split(" = ")[0] for line in self.lines if line[0] == "v")
        names = ", ".join(name for name in results if name.isidentifier())
        body = "".join(f"    {line}\n" for line in self.lines)
        scope = {"torch": torch, "F": F, "math": math}
        exec(f"def program(x, y):\n{body}    return ({names},)", scope)
        return scope["program"]


def _is_exact(x):
    """Whether every dtype holds these values, and their sums and products."""
    finite = x[x.isfinite()].double()
    limit = 128 if x.is_floating_point() else 2**15
    return x.numel() < 2000 and bool(((finite * 4).frac().eq(0) & (finite.abs() <= limit)).all())


def runs(program):
    try:
        with warnings.catch_warnings(action="ignore"):
            return all(_is_exact(program.function()(*program.inputs(each))[-1]) for each in SHAPES)
    except (
        RuntimeError,
        IndexError,
        TypeError,
        ValueError,
        AssertionError,
        NameError,
        SyntaxError,
    ):
        return False


def build(pick, steps=8):
    """A program, with each choice made by `pick`. A step that eager rejects is drawn again."""
    program, values = Program((pick(DTYPES), pick(DTYPES)), pick([False, True]), ()), ["x", "y"]
    for _ in range(steps * 3):
        name, step = f"v{len(values) - 2}", pick(STEPS)
        fields = {
            "a": lambda: pick(values[::-1]),  # noqa: B023
            "b": lambda: pick(values),  # noqa: B023
            "d": lambda: pick([-1, 0, 1]),
            "k": lambda: pick([2, -3, 1, 0.5, -1.5]),
            "n": lambda: pick([1, 2, 3]),
            "s": lambda: f"({pick(SIZES).replace('N', pick(['x.shape[0]', 'y.shape[1]']))})",
            "t": lambda: f"torch.{pick(DTYPES)}",
        }
        text = step.format(
            v=name, **{k: make() for k, make in fields.items() if f"{{{k}}}" in step}
        )
        lines = text.split("@", 1) if "{v}" in step else [f"{name} = {text}"]
        longer = dataclasses.replace(program, lines=(*program.lines, *lines))
        if runs(longer):
            program, values = longer, [*values, name]
        if len(values) - 2 == steps:
            break
    return program if program.lines else dataclasses.replace(program, lines=("v0 = x.clone()",))


@st.composite
def programs(draw):
    return build(lambda choices: draw(st.sampled_from(choices)))
