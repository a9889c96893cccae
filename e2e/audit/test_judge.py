"""The audit tells what varies with eager's kernel from what is wrong."""

import numpy as np
import torch
import torch.nn.functional as F

from e2e import contract
from e2e.audit import judge, known_differences
from e2e.audit.samples import Sample
from e2e.contract import INF, NAN
from onnxscript_nanfix.capture import eager_kernels


@torch.library.custom_op("audit::gelu", mutates_args=(), tags=[torch.Tag.pointwise])
def gelu_with_avx512(x: torch.Tensor) -> torch.Tensor:
    """What eager does on that processor, here on any."""
    return x.clone().masked_fill(x == INF, NAN if x.is_contiguous() else INF)


def kind(function, x, answer):
    sample = Sample(function, ((x,), {}))
    found = judge.outcome(sample, [x], [np.float32(answer)], contract.arrays(function(x)))
    return found and found[0]


def test_an_answer_that_varies_with_the_vector_loop_is_unspecified():
    def function(x):
        return gelu_with_avx512(x * 1)

    x = torch.tensor([INF, 9.0])
    assert kind(function, x, [NAN, 9]) is None
    assert kind(function, x, [INF, 9]) == "unspecified"
    assert kind(function, x, [0, 9]) == "differs"
    assert kind(function, x, [INF, 8]) == "differs"


def test_an_answer_that_varies_with_the_kernel_of_attention_is_unspecified():
    def function(keys):
        ones = torch.ones_like(keys)
        return F.scaled_dot_product_attention(ones, keys, ones, is_causal=True)

    # The fused kernel never reads a later key.
    keys = torch.tensor([[[[1.0], [NAN]]]])
    assert kind(function, keys, [[[[1], [NAN]]]]) is None
    assert kind(function, keys, [[[[NAN], [NAN]]]]) == "unspecified"
    assert kind(function, keys, [[[[1], [1]]]]) == "differs"


def test_the_plain_kernels_keep_views_and_writes_working():
    def function(x):
        y = x.T.exp().T.view(-1)
        y[:2].mul_(2)
        return y + x[:, :1].expand(2, 3).abs().reshape(-1)

    x = torch.arange(6.0).reshape(2, 3)
    with eager_kernels.plain():
        assert not torch.backends.mkldnn.enabled
        plain = function(x)
    assert torch.backends.mkldnn.enabled
    torch.testing.assert_close(plain, function(x))


def test_ties_may_come_in_any_order_but_must_point_at_their_values():
    x = torch.tensor([1.0, 1.0, 0.0])

    def verdict(indices, **options):
        sample = Sample(torch.argsort, ((x,), options))
        found = judge.outcome(sample, [x], [np.array(indices)], contract.arrays(sample(x)))
        return found and found[0]

    assert {verdict([2, 0, 1]), verdict([2, 1, 0])} == {None, "unspecified"}
    assert verdict([2, 1, 0], stable=True) == verdict([2, 0, 0]) == verdict([0, 1, 2]) == "differs"


def test_an_axis_that_only_we_fix_is_harm():
    stock, ours = (judge.empty_result() | {"compared": 1, "dynamic axes": n} for n in (3, 2))
    assert judge.lost_axes(stock, ours) == 1
    assert not judge.lost_axes(ours, stock)
    assert not judge.lost_axes(stock | {"differs": {"one longer": "wrong"}}, ours)


def test_a_size_at_which_the_file_raises_is_a_refusal_and_no_agreement(monkeypatch):
    sample = Sample(torch.squeeze, ((torch.ones(3, 4),), {}))
    monkeypatch.setattr(judge, "samples_of", lambda *_: [sample])
    with torch.no_grad():
        result = judge.judge("squeeze", "dynamic", "export", "onnxruntime", "CPUExecutionProvider")
    assert judge.verdict(result) == "refuses"
    assert result["refuses"] and not result["unspecified"]
    assert judge.verdict(result | {"differs": {"one longer": "wrong"}}) == "differs"


def test_an_axis_is_shown_to_be_dynamic_by_a_length_other_than_1():
    assert judge.varied_axes([torch.ones(5, 5, 5)], [torch.ones(5, 1, 6)]) == {(0, 2)}


def test_longer_offsets_still_rise():
    sample = Sample(None, ((torch.tensor([0, 3]), torch.tensor([3, 0])), {}))
    offsets, indices = dict(sample.resized([[0], [0]]))["one longer"]
    assert (offsets.tolist(), indices.tolist()) == ([0, 0, 3], [3, 0, 3])


def test_only_a_waiver_that_varies_by_processor_may_agree():
    agreeing = judge.empty_result()
    attention = "nn.functional.multi_head_attention_forward"
    assert known_differences.waived()[attention, "float32"]
    assert not known_differences.stale(attention, "float32", agreeing)
    assert known_differences.stale(attention, "float16", agreeing)


def test_a_waiver_covers_its_own_cases_and_fails_once_stale(monkeypatch):
    monkeypatch.setattr(known_differences, "waived", lambda: {("sum", "float32"): {"one", "two"}})
    assert known_differences.unexplained("sum", "float32", {"one": 1, "three": 3}) == {"three": 3}
    assert known_differences.stale(
        "sum", "float32", {"differs": {"one": 1}, "unspecified": {}}
    ) == ["two"]
