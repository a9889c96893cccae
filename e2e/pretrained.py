"""Pretrained models from Hugging Face, as modules that take and give plain tensors."""

import torch

from e2e.harness import noise

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"


def _load(kind, name):
    import transformers

    return getattr(transformers, kind).from_pretrained(name)


class Hidden(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = _load("AutoModel", name)
        self.model.config.use_cache = False
        self.eval()

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, x):
        return self.model(x)[0]


def tokens(*shape):
    return torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))


def text_example(batch=2, length=8):
    return tokens(batch, length), torch.ones(batch, length, dtype=torch.int64)


def resnet():
    model = _load("AutoModelForImageClassification", "microsoft/resnet-50")
    return FirstOutput(model), (noise(1, 3, 224, 224),)


def whisper_encoder():
    return FirstOutput(_load("AutoModel", "openai/whisper-tiny").encoder), (noise(1, 80, 3000),)
