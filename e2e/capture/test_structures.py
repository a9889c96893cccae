"""Ragged, sparse and flexible operands, which torch.export stops at."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

from e2e.contract import NAN
from e2e.harness import noise

LINKS = noise(4, 4) * (noise(4, 4) > 0.3)


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "padding_value": -1, "padding_side": "left"}]
)
def test_pad_sequence(file, options):
    def padded(x, lengths):
        return pad_sequence(x.split(lengths.tolist()), **options)

    exported = file(padded, noise(6, 2), torch.tensor([1, 3, 2]), axes=({0: "n"}, None))
    for lengths in ([4, 1, 1], [0, 2, 7], [0, 0, 0]):
        exported.check(noise(sum(lengths), 2), torch.tensor(lengths))


def test_pad_sequence_of_selections_and_of_inputs(file):
    def padded(x, y):
        return pad_sequence([x, y, x[x > 0]])

    exported = file(padded, noise(3), noise(5), axes=({0: "n"}, {0: "m"}))
    exported.check(noise(8), noise(2))


class Linked(nn.Module):
    def __init__(self, function, links, kind):
        super().__init__()
        self.function = function
        if kind == "buffer":
            self.register_buffer("links", links)
        else:
            self.links = nn.Parameter(links) if kind == "parameter" else links
        self.eval()

    def __deepcopy__(self, _):
        """torch can't copy every sparse tensor."""
        return self

    def forward(self, *args):
        return self.function(self.links, *args)


def products(links, x):
    return (
        *(torch.sparse.mm(links, x), links @ x, torch.mm(links.t(), x), torch.mv(links, x[:, 0])),
        *(torch.sparse.addmm(x, links, x, beta=2, alpha=3), F.linear(x.T, links), x.T @ links),
        torch.mm((links * 2).to(x.dtype), x) + links.to_dense().sum(),
    )


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("buffer", torch.sparse_coo),
        ("parameter", torch.sparse_coo),
        ("attribute", torch.sparse_csr),
    ],
)
def test_products_with_a_sparse_weight(file, kind, layout):
    model = Linked(products, LINKS.to_sparse(layout=layout), kind)
    exported, x = file(model, noise(4, 3), axes=({1: "n"},)), noise(4, 5)
    exported.check(x)
    # A dense product would spread it to each row.
    x[1, 1] = NAN
    exported.check(x)


def test_a_sparse_matrix_that_the_model_makes(file):
    def spread(x, edges):
        count, weights = x.shape[0], x[edges[0], 0]
        made = torch.sparse_coo_tensor(edges, weights, (count, count), check_invariants=False)
        assert made.is_sparse
        return made @ x, torch.sparse.mm((x @ x.T).relu().to_sparse_csr(), x)

    edges = torch.tensor([[0, 1, 1, 3, 1], [2, 0, 3, 3, 0]])
    exported = file(spread, noise(4, 3), edges[:, :3], axes=({0: "n"}, {1: "e"}))
    exported.check(noise(6, 3), edges)


def test_another_use_of_a_sparse_matrix_is_refused(file):
    model = Linked(lambda links, x: torch.sparse.softmax(links, 1) @ x, LINKS.to_sparse(), "buffer")
    with pytest.raises(torch.onnx.OnnxExporterError, match="sparse_softmax"):
        file(model, noise(4, 3))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(file):
    def attend(q, k, v, slopes, documents):
        def biased(score, b, h, i, j):
            return score - slopes[h] * (i - j).abs()

        def is_seen(b, h, i, j):
            return (i > j) & (documents[b][i] == documents[b][j])

        length = q.shape[2]
        mask = create_block_mask(is_seen, 2, None, length, length, device="cpu")
        return flex_attention(q, k, v, biased, mask, enable_gqa=True)

    def given(length):
        heads = (noise(2, count, length, 8, seed=n) for n, count in enumerate((4, 2, 2)))
        return *heads, noise(4), (noise(2, length) > 0).long()

    axes = ({2: "t"}, {2: "t"}, {2: "t"}, None, {1: "t"})
    exported = file(attend, *given(5), axes=axes)
    for length in (5, 9, 130):
        exported.check(*given(length))


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.filterwarnings("ignore:The length of signal")
def test_istft_of_a_dynamic_length(file, center):
    def filtered(x, window):
        spectrum = torch.stft(x, 16, 8, window=window, center=center, return_complex=True)
        return torch.istft(spectrum * 2, 16, 8, window=window, center=center, length=x.shape[1])

    window = torch.hamming_window(16)
    exported = file(filtered, noise(2, 64), window, axes=({1: "n"}, None))
    for length in (64, 45, 1000):
        exported.check(noise(2, length), window)
