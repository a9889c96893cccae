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


def dinov2():
    return FirstOutput(_load("AutoModel", "facebook/dinov2-small"))


def whisper_encoder():
    return FirstOutput(_load("AutoModel", "openai/whisper-tiny").encoder), (noise(1, 80, 3000),)


class DecodingStep(torch.nn.Module):
    """One token of a small Llama with grouped queries, whose cache is an input and an output."""

    def __init__(self, layers=2):
        import transformers

        super().__init__()
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=100,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
        self.model = transformers.LlamaForCausalLM(config)
        self.eval()

    def forward(self, ids, mask, past):
        import transformers

        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


def with_dynamic_shapes(name, dtype):
    """A model, its example and its `dynamic_shapes`."""
    if name == "resnet-50":
        model, (x,) = resnet()
        return model.to(dtype), (x[..., :64, :64].repeat(2, 1, 1, 1).to(dtype),), ({0: "batch"},)
    if name == "decoding step":
        past = [
            tuple(noise(2, 2, 5, 8, dtype=dtype, seed=2 * i + j) for j in (0, 1)) for i in (0, 1)
        ]
        args = (tokens(2, 1) % 100, torch.ones(2, 6, dtype=torch.int64), past)
        cached = {0: "batch", 2: "past"}
        shapes = ({0: "batch"}, {0: "batch", 1: "total"}, [(cached, cached)] * 2)
        return DecodingStep().to(dtype), args, shapes
    return Hidden(name).to(dtype), text_example(), ({0: "batch", 1: "length"},) * 2
