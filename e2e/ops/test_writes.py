"""Writes into a tensor, whose source and indices broadcast."""

import pytest
import torch

from e2e.harness import DOORS, expressions, noise
from onnxscript_nanfix._errors import root_cause

BOTH = (({0: "rows", 1: "columns"},),)


@pytest.mark.thorough
@pytest.mark.parametrize("door", DOORS)
def test_copy_broadcasts_and_converts(export, door):
    targets = [f"x.to(torch.{name}, copy=True)" for name in ("float64", "float16", "int64", "bool")]
    sources = ("x[0]", "x[:, :1] * 9", "x[1, 1]", "x.long()", "0.1", "-2.7", "True", "x.shape[0]")
    calls = [f"{target}.copy_({source})" for target in targets for source in sources]
    calls += ["x.long().copy_(2**40 + 1)", "x.new_zeros(2, *x.shape).copy_(x)"]
    x = noise(4, 6)
    export(expressions(calls), x, door=door).check()
    export(expressions(calls), x, door=door, dynamic=True).check(noise(3, 5))


@pytest.mark.parametrize("door", DOORS)
def test_copy_into_a_view(export, door):
    def function(x):
        y = x * 2
        y[:, ::2].copy_(x[:, :1])
        y.diagonal().copy_(x[0, :1])
        return y

    export(function, noise(4, 6), door=door).check()


@pytest.mark.thorough
@pytest.mark.parametrize("door", DOORS)
def test_a_write_through_windows_is_right_or_refused(export, door):
    def writing(size, step):
        def function(x):
            y = x * 2
            y.unfold(1, size, step).add_(1)
            return y

        return function

    export(writing(3, 3), noise(4, 6), door=door).check()
    for windows in ((1, 2), (4, 4)):
        with pytest.raises(torch.onnx.OnnxExporterError) as caught:
            export(writing(*windows), noise(4, 6), door=door)
        assert "through unfold()" in str(root_cause(caught.value))


@pytest.mark.thorough
def test_a_write_that_the_example_did_not_broadcast(export):
    def function(x):
        y = x * 2
        y[:, ::2] = x[:, :1]
        return y, (x * 2).copy_(x[:, :1]), x.split(2, 1)[0]

    exported = export(function, noise(4, 1), door="export", dynamic_shapes=BOTH)
    for shape in ((4, 1), (3, 2), (2, 7), (0, 3)):
        exported.check(noise(*shape))


@pytest.mark.thorough
def test_copy_between_axes_that_the_example_ties(export):
    free = {0: torch.export.Dim.AUTO}
    function = expressions(["x.clone().copy_(y)"], "x y")
    exported = export(function, noise(3), noise(3), door="export", dynamic_shapes=((free, free),))
    exported.check(noise(5), noise(1, seed=1))


@pytest.mark.thorough
@pytest.mark.parametrize("door", DOORS)
def test_indices_that_are_empty_or_narrow(export, door):
    rows, columns = "torch.arange(x.shape[0])", "torch.arange(x.shape[1])"
    calls = [
        f"x.index_put(({rows}[:, None], {columns}), x[:, :1], accumulate=True)",
        f"x.index_put(({rows}, torch.tensor([0])), x[:, 1])",
        f"x.index_put(({rows}.int(),), x[:, :1])",
        f"x.index_put(((x[:, 0] > 99).nonzero(), {columns}), x.new_ones(()))",
    ]
    exported = export(expressions(calls), noise(4, 6), door=door, dynamic_shapes=BOTH)
    for shape in ((4, 6), (3, 2), (0, 3)):
        exported.check(noise(*shape))
