"""Pretrained models on padded batches."""

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.models


class Hidden(torch.nn.Module):
    def __init__(self, name):
        import transformers

        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)
        self.model.config.use_cache = False

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def tokens(*shape):
    return torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("door", ["table", "export", "stock"])
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
)
def test_left_padding_and_an_all_padding_row(export, name, door):
    example = (tokens(2, 8), torch.ones(2, 8, dtype=torch.int64))
    exported = export(Hidden(name), *example, door=door, dynamic=True)

    ids, mask = tokens(3, 12), torch.ones(3, 12, dtype=torch.int64)
    mask[1, :5] = mask[2] = 0
    expected = exported.model(ids, mask).detach().numpy()
    errors = [
        np.abs(exported.run(ids, mask, optimizer=level)[0] - expected).max()
        for level in exported.sessions
    ]
    print(f"{name} through {door}: largest error {max(errors):.2g}")
    assert [error <= 1e-3 for error in errors] == [door != "stock"] * len(errors)
