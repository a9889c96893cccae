"""Architectures from transformers, shrunk and seeded, with dynamic shapes and padded rows."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import contract, fusions, harness, pretrained
from e2e.harness import noise
from e2e.pretrained import tokens
from onnxscript_nanfix.passes.size_checks import size_checks

pytestmark = pytest.mark.zoo

KINDS = {
    "encoder": "bert roberta distilbert albert electra mpnet deberta-v2 modernbert xlnet roformer",
    "translator": "t5 bart",
    "decoder": "gpt2 llama qwen2 qwen3 gemma2 phi gpt_neox opt falcon mixtral qwen2_moe llama+rope",
    "vision": "vit deit resnet convnext mobilenet_v2 regnet segformer dinov2 swin",
    "audio": "wav2vec2 hubert whisper",
}
SMALL = {
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size",
    64: "intermediate_size d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads num_local_experts "
    "decoder_attention_heads num_experts num_conv_pos_embedding_groups",
    8: "head_dim d_kv d_head num_conv_pos_embeddings patch_size",
    100: "vocab_size",
}
_STAGES = {"depths": [1] * 4, "hidden_sizes": [8, 16, 16, 32]}
_WAVE = {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]}
OWN = {
    "falcon": {"num_kv_heads": 4, "num_key_value_heads": 1},
    "resnet": _STAGES,
    "convnext": _STAGES | {"patch_size": 4},
    "regnet": _STAGES | {"groups_width": 8},
    "segformer": _STAGES | {"num_attention_heads": [1, 2, 2, 4], "sr_ratios": [2, 2, 1, 1]},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    **dict.fromkeys(("vit", "deit", "dinov2"), {"image_size": 32}),  # noqa: RUF024
    **dict.fromkeys(("wav2vec2", "hubert"), _WAVE),
    "swin": {
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 3,
        "patch_size": 4,
    },
    # Its frequencies change beyond this length, which only the longest input has.
    "llama+rope": {
        "max_position_embeddings": 9,
        "rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0},
        "initializer_range": 0.2,
    },
    "whisper": {"max_source_positions": 20, "num_mel_bins": 8},
}


# By the length that the other kinds have.
RESOLUTIONS = {8: (64, 64), 4: (32, 96), 11: (75, 67), 6: (96, 128)}


def config_of(name, sizes, own):
    """`sizes` has, for each number, the names under which an architecture may take it."""
    import transformers

    name = name.partition("+")[0]
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    chosen = {key: size for size, keys in sizes.items() for key in keys.split() if key in defaults}
    ids = {key: 1 for key in defaults if key.endswith("_token_id")}
    return transformers.AutoConfig.for_model(name, **chosen | ids | own)


class Wrapped(torch.nn.Module):
    def __init__(self, name, kind, config=None):
        import transformers

        super().__init__()
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(
            config or config_of(name, SMALL, OWN.get(name, {}))
        )
        self.model, self.kind = model.encoder if name == "whisper" else model, kind
        self.eval()

    def forward(self, x, mask=None, past=None):
        import transformers

        if self.kind == "decoder":
            cache = transformers.DynamicCache()
            for layer, (keys, values) in enumerate(past or ()):
                cache.update(keys, values, layer)
            output = self.model(x, attention_mask=mask, cache=cache, use_cache=True)
            return output[0], [(layer.keys, layer.values) for layer in cache.layers]
        if self.kind == "translator":
            return self.model(x, attention_mask=mask, decoder_input_ids=x, use_cache=False)[0]
        return self.model(x, **({} if mask is None else {"attention_mask": mask}))[0]


def inputs(name, model, dtype, batch, length):
    """The arguments, and their dynamic axes."""
    if name in ("vit", "deit"):
        return (noise(batch, 3, 32, 32, dtype=dtype),), ({0: "batch"},)
    if model.kind == "vision":
        # DINOv2 is exported at its own resolution.
        size = (32, 32) if (name, length) == ("dinov2", 8) else RESOLUTIONS[length]
        return (noise(batch, 3, *size, dtype=dtype),), ({0: "batch", 2: "height", 3: "width"},)
    if name == "whisper":
        return (noise(batch, 8, 40, dtype=dtype),), ({0: "batch"},)
    if model.kind == "audio":
        return (noise(batch, 70 * length, dtype=dtype),), ({0: "batch", 1: "samples"},)
    ids, mask = tokens(batch, length) % 98 + 2, torch.ones(batch, length, dtype=torch.int64)
    if batch > 2:
        mask[1, : length // 2] = mask[2] = 0
    if model.kind != "decoder":
        return (ids, mask), ({0: "batch", 1: "length"},) * 2
    new, cached = length // 2 - 1, {0: "batch", 2: "past"}
    past = [(k.clone(), v.clone()) for k, v in model(ids[:, :-new], mask[:, :-new])[1]]
    axes = ({0: "batch", 1: "new"}, {0: "batch", 1: "total"}, [(cached, cached)] * len(past))
    return (ids[:, -new:].clone(), mask, past), axes


CASES = [
    pytest.param(name, kind, getattr(torch, dtype), id=f"{name}-{dtype}")
    for kind, names in KINDS.items()
    for name in names.split()
    for dtype in ("float32", "float16")
]


@pytest.mark.parametrize(("name", "kind", "dtype"), CASES)
@torch.no_grad()
def test_architecture(provider, name, kind, dtype):
    """It matches eager, and `check` has no finding. One export serves both: some take minutes."""
    model = Wrapped(name, kind).to(dtype)
    example, axes = inputs(name, model, dtype, 2, 8)
    fixes = harness.fixes_for(provider)
    program = harness.export_program(model, example, "export", fixes, dynamic_shapes=axes)
    run = harness.load(program.model_proto, provider)
    # BART in float16 branches on whether its values are finite.
    if kind != "vision" and name != "llama+rope" and (name, dtype) != ("bart", torch.float16):
        # OPT slices its positions by the cache's length, so a mask that is too short is refused.
        assert bool(size_checks(program.model)) == (name == "opt")
        assert "If" not in {node.op_type for node in program.model.graph}
    for shape in ((1, 4), (3, 11), (5, 6)):
        args = inputs(name, copy.deepcopy(model), dtype, *shape)[0]
        if (name, shape[1]) == ("mobilenet_v2", 11):
            # Each stage pads by the parity of both axes, which makes 1,024 paths.
            with pytest.raises(Exception, match="not exported for"):
                run(args)
            continue
        for actual, expected in zip(
            run(args), contract.arrays(copy.deepcopy(model)(*args)), strict=True
        ):
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            bound = scale * (1e-4 if dtype == torch.float32 else 2e-2)
            contract.assert_close(actual, expected, 0, bound)
    # These have more branches than a file takes.
    ignore = ["refusals"] if name in ("mobilenet_v2", "swin") else []
    options = {"dynamic_shapes": axes, "runtime": provider, "ignore": ignore}
    report = nanfix.check(model, example, onnx_model=program, **options)
    assert report.ok, str(report)


@torch.no_grad()
def ours_and_stock(name, kind, dtype, targets=("onnxruntime",)):
    """Ours for each target. The last is None where the stock exporter gives no model."""
    model = Wrapped(name, kind).to(dtype)
    example, axes = inputs(name, model, dtype, 2, 8)
    # Other resolutions add paths, and stock has only one to compare with.
    options = {"dynamic_shapes": ({0: "batch"},) if kind == "vision" else axes}
    ours = [
        harness.export_program(model, example, "export", {"target": each}, **options).model_proto
        for each in targets
    ]
    try:
        return *ours, harness.export_program(model, example, "stock", **options).model_proto
    except torch.onnx.OnnxExporterError:
        return *ours, None


@pytest.mark.parametrize(("name", "kind", "dtype"), CASES[::2])
def test_no_fusion_is_lost(name, kind, dtype):
    ours, stock = ours_and_stock(name, kind, dtype)
    assert not (fusions.fused_nodes(stock) if stock else Counter()) - fusions.fused_nodes(ours)


def test_t5_with_gradients_on(provider):
    model = Wrapped("t5", "translator")
    example, axes = inputs("t5", model, None, 2, 8)
    program = harness.export_program(model, example, "export", dynamic_shapes=axes)
    args = inputs("t5", model, None, 3, 11)[0]
    (actual,) = harness.load(program.model_proto, provider)(args)
    np.testing.assert_allclose(actual, model(*args).detach(), 0, 1e-4)


@torch.no_grad()
def test_bart_clamps_what_has_overflowed(provider):
    model = Wrapped("bart", "translator").half()
    model.model.encoder.layers[-1].final_layer_norm.weight[0] = 6e4
    encoder = pretrained.FirstOutput(model.model.encoder)
    ids = tokens(64, 8) % 98 + 2
    calm = next(row for row in ids.view(-1, 1, 2) if encoder(row).abs().max() < 6e4)
    wild = next(row for row in ids.view(-1, 1, 2) if encoder(row).abs().max() > 64000)
    run = harness.load(harness.export_program(encoder, (calm,), "export").model_proto, provider)
    for row in (calm, wild):
        np.testing.assert_allclose(run((row,))[0], encoder(row), 2e-2, 2e-2)
