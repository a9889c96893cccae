"""Complex numbers and spectra, through `export()`."""

import warnings

import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e.harness import expressions, noise, specials

SPECTRA_ULP = next(fix.budget_ulp for fix in nanfix.fixes() if fix.name == "spectra")
WINDOW = "window=torch.hann_window(12, dtype=x.dtype)"
SPECTRA = {
    "one axis": [
        f"torch.fft.{name}({'x' if name in ('rfft', 'ihfft') else 'z'}, {how})"
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        for how in ("norm='ortho'", "n=24", "n=7, dim=0, norm='forward'", "n=2 * x.shape[1]")
    ],
    "two axes": [
        *(f"torch.fft.{name}(z, {how})" for name in ("fft2", "irfftn") for how in ("", "s=(5, 8)")),
        *("torch.fft.rfft2(x, s=(4, 9))", "torch.fft.fftshift(torch.fft.fft(x))"),
    ],
    "short time": [
        f"x.stft(16, 4, 12, {WINDOW}, return_complex=True).abs()",
        "x[0].stft(12, 3, 12, x[0, :12] / 4, False, 'reflect', True, False, True)",
        f"(x.stft(12, 3, {WINDOW}, return_complex=True) * 1j).istft(12, 3, {WINDOW})",
        f"x.stft(12, 4, {WINDOW}, return_complex=True).istft(12, 4, {WINDOW}, length=20)",
    ],
}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.thorough)], ids=str
)
@pytest.mark.parametrize("family", SPECTRA)
def test_spectra_at_dynamic_lengths(export, family, dtype):
    compute = expressions(SPECTRA[family], "x z")

    def function(x):
        return compute(x, torch.complex(x, x.flip(1)))

    exported = export(
        function, noise(3, 30, dtype=dtype), door="export", dynamic_shapes=(({1: "n"},),)
    )
    for length in (30, 32, 41):
        exported.check(noise(3, length, dtype=dtype), ulp=SPECTRA_ULP, scale=32)


def test_arithmetic(export):
    sources = [
        "z * w",
        "z / w",
        "z + 2j",
        "1 - z",
        "z * w.real",
        "z.conj() * 0.5",
        "z ** 2",
        "z.exp()",
    ]
    sources += ["z.log()", "z.sqrt()", "z @ w.mH", "z.sum(-1)", "z[..., 1:].mean(0)", "z.sgn()"]
    sources += [
        "torch.cat([z, w.real], -1)",
        "torch.where(z.real > 0, z, 1j)",
        "z.chunk(2, -1)",
        "z != w",
    ]
    sources += ["torch.polar(z.abs(), w.angle())", "torch.einsum('ij,kj->ik', z, w)", "z.T.imag"]
    z, w = (torch.view_as_complex(noise(3, 4, 2, seed=seed)) for seed in (1, 2))
    function = expressions(sources, "z w")

    def resolved(z, w):
        return {source: value.resolve_conj() for source, value in function(z, w).items()}

    export(resolved, z, w, door="export").check(ulp=16, scale=1)


def test_angle_and_abs_on_the_axes(export):
    z = torch.cat([specials(torch.cfloat), torch.tensor([1e30 + 1e30j, 1e-30j])])
    export(lambda z: (z.angle(), z.abs()), z, door="export").check(ulp=4, signed_zeros=True)


def test_a_real_tensor_like_a_complex_one(export):
    calls = [f"torch.{name}_like(x, dtype=torch.float64)" for name in ("ones", "zeros")]
    calls += ["torch.full_like(x, 0.1, dtype=torch.float64)", "x.new_ones(2, dtype=torch.int64)"]
    calls += ["x.new_full((2,), 2**40 + 1, dtype=torch.int64)"]
    export(expressions(calls), torch.ones(3, dtype=torch.cfloat), door="export").check()


@pytest.mark.thorough
def test_a_complex_tensor_converted_on_its_way_into_a_real_one(export):
    calls = ["x.clone().copy_(z[0])", "x.bool().copy_(z)", "x.double().copy_(z)"]
    calls += ["x.clone().fill_(z[0, 1])", "x.slice_scatter(z)", "x.select_scatter(z[1], 0, 0)"]
    calls += ["x.diagonal_scatter(z[0])", "z.mean(1, dtype=x.dtype)", "z.mean(dtype=torch.float64)"]
    x, z = noise(2, 2), torch.tensor([[2j, 3 + 0j], [0j, -1 + 1j]])
    with warnings.catch_warnings(action="ignore"):
        export(expressions(calls, "x z"), x, z, door="export").check()


def test_zero_to_a_power(export):
    powers = torch.tensor([0j, 1j, -1, -0.5, -1 + 3j, 1 + 1j])
    function = expressions(["x ** y", "0 ** y", "x ** -1.5"], "x y")
    export(function, torch.zeros_like(powers), powers, door="export").check()


def test_a_length_that_two_bounds_pin_stays_dynamic(export):
    """A transform to 8 asks if the length is less, and then if it is more."""

    def function(x):
        z = torch.complex(x, x.flip(1))
        return torch.fft.fft2(z, s=(5, 8)), torch.fft.irfftn(z), torch.fft.rfft2(x, s=(4, 9))

    exported = export(function, noise(3, 30), door="export", dynamic_shapes=(({1: "n"},),))
    for length in (2, 7, 8, 9, 10, 30):
        exported.check(noise(3, length), ulp=SPECTRA_ULP, scale=32)
