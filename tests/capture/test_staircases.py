"""The short form of a size is the same function as the long one."""

import math

import hypothesis
import pytest
import sympy
from hypothesis import strategies
from torch.utils._sympy import functions as fn

from onnxscript_nanfix.capture.conditions import value_at
from onnxscript_nanfix.capture.staircases import shortened

N = sympy.Symbol("n", integer=True)
SMALL, DIVISORS = strategies.integers(-9, 9), strategies.integers(1, 8)


def after_same_padding(n, kernel, stride):
    padding = fn.Max((fn.CeilToInt(fn.IntTrueDiv(n, stride)) - 1) * stride + kernel - n, 0)
    return fn.FloorDiv(n + padding - kernel, stride) + 1


def test_same_padding_does_not_nest():
    size = N
    for kernel in (3, 5, 3):
        size = shortened(after_same_padding(size, kernel, 2))
    assert size == fn.FloorDiv(N - 1, 8) + 1


def test_padding_to_a_multiple_is_known_to_be_no_shorter():
    padded = shortened(N + fn.PythonMod(7 - fn.PythonMod(N, 7), 7))
    assert padded == 7 * fn.FloorDiv(N - 1, 7) + 7
    assert shortened(sympy.Le(N, padded)) is sympy.true
    assert shortened(sympy.Lt(N, padded)).free_symbols


@pytest.mark.parametrize(
    "size",
    [fn.FloorDiv(fn.Max(N, 5), 2) + N, fn.FloorDiv(N, 2) + fn.FloorDiv(N, 3), fn.PythonMod(N, 4)],
    ids=["a bend", "uneven steps", "no rise"],
)
def test_what_is_no_staircase_stays(size):
    assert shortened(size) == size


def grown(parts):
    """Pairs of an expression and the same in plain Python."""

    def one(kind, part, number):
        return kind[0](part[0], number), lambda n: kind[1](part[1](n), number)

    def two(kind, a, b):
        return kind[0](a[0], b[0]), lambda n: kind[1](a[1](n), b[1](n))

    adding, scaling = (lambda a, b: a + b,) * 2, (lambda a, b: a * b,) * 2
    dividing = [
        (fn.FloorDiv, lambda a, b: a // b),
        (fn.PythonMod, lambda a, b: a % b),
        (lambda a, b: fn.CeilToInt(fn.IntTrueDiv(a, b)), lambda a, b: math.ceil(a / b)),
    ]
    return (
        strategies.builds(one, strategies.sampled_from([adding, scaling]), parts, SMALL)
        | strategies.builds(one, strategies.sampled_from(dividing), parts, DIVISORS)
        | strategies.builds(
            two, strategies.sampled_from([adding, (fn.Max, max), (fn.Min, min)]), parts, parts
        )
    )


@hypothesis.settings(max_examples=300, deadline=None, derandomize=True, database=None)
@hypothesis.given(strategies.recursive(strategies.just((N, int)), grown, max_leaves=6))
def test_it_has_the_same_values(pair):
    short = shortened(sympy.sympify(pair[0]))
    for n in (*range(-20, 130), 10**6 + 1):
        assert value_at(short, {"n": n}) == pair[1](n)
