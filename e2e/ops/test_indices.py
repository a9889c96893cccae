"""An index that eager rejects for being negative doesn't count from the end in the file."""

import pytest
import torch

from e2e.harness import Exported, expressions, noise

# A GPU's kernels can't raise.
CPU = "CPUExecutionProvider"
CALLS = [
    "F.embedding(i, x)",
    "F.embedding(i.int(), x)",
    "F.embedding_bag(i[None], x)",
    "F.cross_entropy(x[:2], i)",
    "F.cross_entropy(x[:2], i, label_smoothing=0.1, ignore_index=3)",
    "F.nll_loss(x[:2], i, ignore_index=-2)",
    "F.one_hot(i, 3)",
    "F.one_hot(i)",
    "x.index_select(1, i)",
    "x.gather(0, i[None])",
    "x.scatter(0, i[None], 1.0)",
    "x.scatter_add(0, i[None], x)",
    "x.index_add(0, i, x[:2])",
    "x.index_copy(1, i, x[:, :2])",
]


@pytest.mark.parametrize("call", CALLS)
def test_a_negative_index_raises(call):
    x, function = noise(3, 3), expressions([call], "x i")
    exported = Exported(function, x, torch.tensor([0, 2]), provider=CPU, door="export")
    exported.check(ulp=16, scale=1)
    with pytest.raises((RuntimeError, IndexError)):
        function(x, torch.tensor([0, -1]))
    with pytest.raises(Exception, match=r"(?i)ind(ex|ice)|range"):
        exported.run(x, torch.tensor([0, -1]))


@pytest.mark.parametrize(
    ("count", "door"), [("3", "table"), ("3", "export"), ("x.shape[0]", "export")]
)
@pytest.mark.parametrize("beyond", [-1, 3])
def test_one_hot_of_a_class_out_of_range_raises(count, door, beyond):
    x, function = noise(3, 2), expressions([f"F.one_hot(i, {count})"], "x i")
    classes = torch.tensor([0, 2, 1, 1])
    exported = Exported(function, x, classes, provider=CPU, door=door, dynamic=True)
    exported.check(ulp=0)
    with pytest.raises(Exception, match=r"(?i)ind(ex|ice)|range"):
        exported.run(x, torch.tensor([0, beyond, 1, 1]))


def test_the_ignored_class_may_be_negative(export):
    calls = expressions(["F.cross_entropy(x, i)", "F.nll_loss(x, i, ignore_index=-100)"], "x i")
    export(calls, noise(2, 3), torch.tensor([1, -100])).check(ulp=16)


def test_an_index_that_cant_be_negative_costs_nothing(export):
    calls = ["F.embedding(torch.arange(i.shape[0]), x)"]
    exported = export(expressions(calls, "x i"), noise(3, 3), noise(2), door="export", dynamic=True)
    assert "Where" not in exported.op_types
