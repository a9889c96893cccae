"""The caches of transformers as inputs and outputs."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import harness, pages
from e2e.harness import noise
from e2e.pretrained import tokens

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
AXES = {"input_ids": {0: "batch", 1: "new"}, "cache": {0: "batch", 2: "past"}}
LAYERS = [f"{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value")]


def small(name, **more):
    import transformers

    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes, **counts, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


class Decoder:
    """Feeds each `present` back by its name, from an empty cache."""

    def __init__(self, program, provider, batch=1):
        self._session = harness.open_session(
            program.model_proto.SerializeToString(), provider, "on"
        )
        self._past = {
            each.name: np.zeros(
                [n if isinstance(n, int) else batch * (n == "batch") for n in each.shape],
                np.int64 if "int64" in each.type else np.float32,
            )
            for each in self._session.get_inputs()
            if each.name.startswith("past_key_values.")
        }

    def __call__(self, **inputs):
        names = ["logits", *(name.replace("past_key_values", "present") for name in self._past)]
        feeds = {name: x.numpy() for name, x in inputs.items()} | self._past
        logits, *present = self._session.run(names, feeds)
        self._past = dict(zip(self._past, present, strict=True))
        return logits


@pytest.mark.thorough
def test_transformers_is_not_imported():
    code = "import sys, torch, onnxscript_nanfix as n; n.export(torch.nn.ReLU(), torch.ones(1)); "
    subprocess.run(
        [sys.executable, "-c", code + "assert 'transformers' not in sys.modules"], check=True
    )


@pytest.mark.zoo
def test_a_model_as_it_comes():
    model, args = small("llama"), (tokens(2, 5) % 100,)
    program = nanfix.export(model, args, verbose=False)
    names = [each.name for each in program.model.graph.outputs]
    assert names == ["logits", *(f"present.{each}" for each in LAYERS)]
    assert nanfix.check(model, args).ok


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("name", "past", "new", "option"),
    [
        ("llama", 0, 3, "dynamic_shapes"),
        ("llama", 3, 2, "dynamic_axes"),
        ("llama", 3, 1, "dynamic_shapes"),
        ("mistral", 3, 2, "dynamic_shapes"),
    ],
)
@torch.no_grad()
def test_one_file_serves_the_prompt_and_each_step(provider, name, past, new, option):
    import transformers

    model, ids = (
        small(name, **{"sliding_window": 6} if name == "mistral" else {}),
        tokens(3, 12) % 100,
    )
    cache = model(ids[:2, :past])[1] if past else transformers.DynamicCache()
    arguments = {"args": (ids[:2, :new].clone(),), "kwargs": {"cache": cache}, option: AXES}
    program = nanfix.export(model, **arguments, verbose=False)
    assert cache.get_seq_length() == past
    names = [each.name for each in program.model.graph.inputs]
    assert names == ["input_ids", *(f"past_key_values.{each}" for each in LAYERS)]
    decoder = Decoder(program, provider, 3)
    steps = [decoder(input_ids=part) for part in ids.split([4, 1, 1, 3, 1, 2], 1)]
    np.testing.assert_allclose(np.concatenate(steps, 1), model(ids).logits, 0, 1e-5)
    if option == "dynamic_axes":
        report = nanfix.check(model, **arguments)
        assert report.ok and len(report.shapes) > 3


@pytest.mark.zoo
def test_a_sliding_window_that_has_dropped_tokens_is_refused():
    model, ids = small("mistral", sliding_window=4), tokens(1, 9) % 100
    with pytest.raises(ValueError, match="counts its tokens in Python"):
        nanfix.export(model, (ids,), kwargs={"cache": model(ids)[1]})


@pytest.mark.zoo
@pytest.mark.caches
@pytest.mark.parametrize("name", ["llama", "lfm2"])
@torch.no_grad()
def test_a_blank_cache_that_has_counters(provider, name):
    import transformers

    def blank():
        if name == "llama":
            return transformers.StaticCache(config=model.config, max_cache_len=16)
        return transformers.DynamicCache(config=model.config)

    layers = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
    model = small(name, initializer_range=0.3, **layers if name == "lfm2" else {})
    ids, past = tokens(1, 9) % 100, {2: "past"} if name == "lfm2" else None
    axes = {"input_ids": {1: "new"}, "cache": past}
    program = nanfix.export(
        model, (ids[:, :4],), kwargs={"cache": blank()}, dynamic_shapes=axes, verbose=False
    )
    decoder = Decoder(program, provider)
    steps = [decoder(input_ids=part) for part in ids.split([4, 1, 1, 2, 1], 1)]
    np.testing.assert_allclose(np.concatenate(steps, 1), model(ids).logits, 0, 1e-4)


@pytest.mark.zoo
@pytest.mark.caches
def test_a_static_sliding_window_is_refused():
    import transformers

    model = small("mistral", sliding_window=4)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    with pytest.raises(ValueError, match="StaticSlidingWindowLayer counts its tokens in Python"):
        nanfix.export(model, (tokens(1, 3) % 100,), kwargs={"cache": cache})


@pytest.mark.models
def test_the_example_generates_what_eager_does(tmp_path, monkeypatch):
    example = pages.DOCS.parent / "examples/generate.py"
    assert len(example.read_text("utf-8").splitlines()) <= 25
    monkeypatch.chdir(tmp_path)
    scope = runpy.run_path(str(example))
    ids = scope["ids"]
    with torch.no_grad():
        for _ in range(32):
            ids = torch.cat([ids, scope["model"](ids).logits[:, -1:].argmax(-1)], 1)
    assert scope["tokens"] == ids[0, -32:].tolist()


@pytest.mark.models
@pytest.mark.parametrize("name", ["google/flan-t5-small", "openai/whisper-tiny"])
@torch.no_grad()
def test_an_encoder_and_a_decoder(provider, name):
    import transformers

    if "whisper" in name:
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
        source, axes = {"input_features": noise(1, 80, 3000)}, {}
    else:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        source, axes = {"input_ids": tokens(1, 7)}, {"input_ids": {1: "source"}}
    ids = torch.tensor([[model.config.decoder_start_token_id, 11]])
    cache = transformers.EncoderDecoderCache(
        transformers.DynamicCache(), transformers.DynamicCache()
    )
    program = nanfix.export(
        model,
        kwargs={**source, "decoder_input_ids": ids, "cache": cache},
        dynamic_shapes={**axes, "decoder_input_ids": {1: "new"}, "cache": {2: "past"}},
        verbose=False,
    )
    assert "past_key_values.0.decoder.key" in [each.name for each in program.model.graph.inputs]
    source = {"input_ids": tokens(1, 11)} if axes else source
    decoder, new = Decoder(program, provider), ids
    for _ in range(6):
        logits = decoder(**source, decoder_input_ids=new)[:, -1:]
        expected = model(**source, decoder_input_ids=ids, use_cache=False).logits[:, -1:]
        np.testing.assert_allclose(logits, expected, 0, 2e-3)
        new = expected.argmax(-1)
        assert logits.argmax() == new
        ids = torch.cat([ids, new], 1)
