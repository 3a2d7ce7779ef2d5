import copy
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from qiattn import Config, DeviceError, InputError, open_backend, reference
from qiattn.torch import disable, enable
from qiattn.torch.huggingface.interface import cache_argument
from qiattn.torch.huggingface.language_model import step
from running import output_of, serving
from tiny_models import DECODERS, SIZES, build, padded

SOFTMAX = Config(iterations=0)
every_decoder = pytest.mark.parametrize("kind", DECODERS)
every_backend = pytest.mark.parametrize("backend", ["torch", "model", "rtl"])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def ids():
    return torch.randint(2, 50, (2, 12), generator=torch.Generator().manual_seed(0))


@every_decoder
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_with_no_steps_a_decoder_equals_eager_attention(kind, side, ids):
    model, batch = build(kind), padded(ids, side)
    real = batch["attention_mask"].bool()
    expected = model(**batch).logits
    enable(model, SOFTMAX)
    assert_close(model(**batch).logits[real], expected[real], atol=1e-4, rtol=0)


@pytest.fixture
def _as_if_long(monkeypatch):
    monkeypatch.setattr("qiattn.torch.attention.blocks._CPU_BLOCK", 1)
    monkeypatch.setattr("qiattn.torch.attention.blocks._LEAST_QUERIES", 5)
    monkeypatch.setattr("qiattn.torch.huggingface.masks._LARGEST_WHOLE", 0)


@every_decoder
@pytest.mark.usefixtures("_as_if_long")
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_blocks_and_described_masks_give_eager_attentions_weights(kind, side, ids):
    model, batch = build(kind), padded(ids, side)
    real = batch["attention_mask"].bool()
    expected = model(**batch, output_attentions=True).attentions
    enable(model, SOFTMAX)
    found = model(**batch, output_attentions=True).attentions
    for ours, eager in zip(found, expected, strict=True):
        assert_close(ours.transpose(1, 2)[real], eager.transpose(1, 2)[real], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "cached", "new"),
    [("mistral", 0, 4096), ("mistral", 0, 4097), ("llama", 3000, 3000), ("llama4_text", 0, 4097)],
)
def test_long_inputs_equal_eager_attention(kind, cached, new):
    """Llama 4 attends in chunks. Such a mask has no description, so it is made in blocks."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {
        "mistral": {"sliding_window": 4096},
        "llama4_text": {"attention_chunk_size": 1000, "head_dim": 8, "intermediate_size_mlp": 8},
    }.get(kind, {})
    model, ids = build(kind, **sizes), torch.randint(2, 50, (1, cached + new))

    def logits():
        cache = step(model, ids[:, :cached])[1] if cached else None
        return model(ids[:, cached:], **{cache_argument(type(model)): cache}).logits

    expected = logits()
    enable(model, SOFTMAX)
    assert_close(logits(), expected, atol=2e-4, rtol=0)


@every_decoder
def test_packed_documents_equal_eager_attention(kind, ids):
    model, positions = build(kind), torch.tensor([[*range(5), *range(7)], [*range(12)]])
    expected = model(ids, position_ids=positions, use_cache=False).logits
    enable(model, SOFTMAX)
    found = model(ids, position_ids=positions, use_cache=False).logits
    assert_close(found, expected, atol=1e-4, rtol=0)


@every_decoder
@pytest.mark.usefixtures("_as_if_long")
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
def test_with_no_steps_generation_equals_eager_attentions(kind, options, ids):
    model, batch = build(kind), padded(ids, "left")
    expected = model.generate(**batch, max_new_tokens=6, **options)
    enable(model, SOFTMAX)
    assert torch.equal(model.generate(**batch, max_new_tokens=6, **options), expected)


@pytest.mark.parametrize("is_boolean", [False, True])
def test_a_whole_mask_of_the_users_own(is_boolean, ids):
    model, visible = build(), torch.ones(2, 1, 12, 12, dtype=torch.bool).triu(-3)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    expected = model(ids, attention_mask=additive).logits
    enable(model, SOFTMAX)
    found = model(ids, attention_mask=visible if is_boolean else additive).logits
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("asked_in", ["the call", "the configuration"])
def test_a_vision_transformer_equals_eager_attention(asked_in):
    model, images = build("vit", hf.AutoModel, image_size=8, patch_size=2), torch.randn(2, 3, 8, 8)
    options = {"output_attentions": True} if asked_in == "the call" else {}
    model.config.output_attentions = not options
    expected = model(images, **options)
    enable(model, SOFTMAX)
    assert_close(dict(model(images, **options)), dict(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_encoders_cross_attention_and_position_bias_equal_eager_attention(kind, ids):
    model, batch = build(kind, hf.AutoModel), padded(ids, "right")
    if kind == "t5":
        if not hasattr(sys.modules[type(model).__module__], "ALL_ATTENTION_FUNCTIONS"):
            with pytest.raises(InputError, match="T5Attention"):  # in older transformers
                enable(model)
            return
        batch["decoder_input_ids"] = ids[:, :5]
    expected = model(**batch).last_hidden_state
    enable(model, SOFTMAX)
    assert_close(model(**batch).last_hidden_state, expected, atol=1e-4, rtol=0)
    enable(model, Config.paper(threshold=0.1))
    assert not torch.allclose(model(**batch).last_hidden_state, expected, atol=1e-2)
    disable(model)
    assert torch.equal(model(**batch).last_hidden_state, expected)


@every_backend
def test_the_attention_weights_are_the_operator_applied_to_eager_ones(backend, ids):
    model = build()
    before = model(ids, output_attentions=True).attentions[0]
    enable(model, Config.paper(), backend)
    after = model(ids, output_attentions=True).attentions[0]
    assert (after - before).abs().max() > 0.1
    np.testing.assert_allclose(after, reference(before.log(), Config.paper()), atol=2e-3)


@every_backend
def test_hidden_positions_get_exactly_zero(backend, ids):
    model = build()
    enable(model, Config.paper(), backend)
    output = model(**padded(ids, "left"), output_attentions=True)
    assert output.logits.isfinite().all()
    for weights in output.attentions:
        assert not weights.triu(1).any()
        assert not weights[0, :, :, :3].any()  # which leaves the first three rows all zero


@every_backend
@every_decoder
def test_a_later_token_never_changes_an_earlier_output(backend, kind, ids):
    model = build(kind)
    enable(model, Config.paper(), backend)
    changed = ids.clone()
    changed[:, 7:] = ids[:, 7:].flip(0)
    first, second = model(ids).logits, model(changed).logits
    assert torch.equal(first[:, :7], second[:, :7])
    assert not torch.equal(first[:, 7:], second[:, 7:])


@every_decoder
def test_cached_decoding_equals_prefill(kind, ids):
    model = build(kind)
    enable(model, Config.paper())
    cache = {cache_argument(type(model)): step(model, ids[:, :6])[1]}
    pieces = [model(piece, **cache).logits for piece in ids[:, 6:].split([3, 1, 2], 1)]
    assert_close(torch.cat(pieces, 1), model(ids).logits[:, 6:], atol=1e-4, rtol=0)


@every_backend
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_left_padding_does_not_change_generation(backend, cache, ids):
    model = build()
    enable(model, Config.paper(), backend)
    alone = model.generate(ids[:1, 3:], max_new_tokens=5)
    batched = model.generate(**padded(ids, "left"), max_new_tokens=5, cache_implementation=cache)
    assert torch.equal(batched[0, 3:], alone[0])


@every_decoder
@pytest.mark.parametrize("backend", ["torch", "model"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models_run(backend, dtype, kind, ids):
    model, batch = build(kind).to(dtype), padded(ids, "right")
    expected = model(**batch, output_attentions=True).attentions[0]
    enable(model, SOFTMAX, backend)
    assert_close(model(**batch, output_attentions=True).attentions[0], expected, atol=2e-2, rtol=0)


def test_disable_restores_the_first_attention(ids):
    model = build(attention="sdpa")
    expected = model(ids).logits
    enable(model)
    enable(model, Config.paper())
    assert not torch.allclose(model(ids).logits, expected, atol=1e-2)
    disable(model)
    disable(model)
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(model(ids).logits, expected)


def test_models_built_from_one_configuration_keep_their_own_settings(ids):
    first = build()
    second = type(first)(first.config).eval()
    second.load_state_dict(first.state_dict())
    eager = first(ids).logits
    enable(first, Config.paper())
    paper = first(ids).logits
    assert torch.equal(second(ids).logits, eager)
    enable(second, SOFTMAX)
    assert_close(second(ids).logits, eager, atol=1e-4, rtol=0)
    disable(second)
    assert torch.equal(first(ids).logits, paper)


def test_a_copy_is_enabled_and_independent(ids):
    model = build()
    eager = model(ids).logits
    enable(model, Config.paper())
    twin = copy.deepcopy(model)
    assert torch.equal(twin(ids).logits, model(ids).logits)
    disable(twin)
    assert torch.equal(twin(ids).logits, eager)
    assert not torch.equal(model(ids).logits, eager)


@every_backend
def test_a_copy_opens_a_backend_of_its_own(backend, ids):
    model = build()
    enable(model, Config.paper(), backend)
    twin, expected = copy.deepcopy(model), model(ids).logits
    disable(model)
    assert torch.equal(twin(ids).logits, expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "model"])
def test_a_pickled_model_works_in_a_new_process(backend, ids, tmp_path):
    model = build()
    eager = model(ids).logits
    enable(model, Config.paper(), backend)
    torch.save((model, ids, model(ids).logits, eager), tmp_path / "model.pt")
    program = """if True:
        import torch
        model, ids, expected, eager = torch.load("model.pt", weights_only=False)
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-3, rtol=0)
        import qiattn.torch
        qiattn.torch.disable(model)
        torch.testing.assert_close(model(ids).logits, eager)
    """
    output_of(sys.executable, "-c", program, cwd=tmp_path)


def test_a_model_with_a_live_connection_says_why_it_cannot_be_copied():
    model = build()
    with serving(sys.executable, "-m", "qiattn", "serve", "--backend=model") as address:
        enable(model, backend=address)
        with pytest.raises(InputError, match=r"live TcpBackend: call qiattn\.torch\.disable"):
            copy.deepcopy(model)
        disable(model)
    copy.deepcopy(model)


def test_continuous_batching_is_refused_until_the_model_is_disabled():
    model = build()
    enable(model)
    with pytest.raises(InputError, match="generate_batch"):
        model.generate_batch([[3, 4, 5]], hf.GenerationConfig(max_new_tokens=2))
    assert model.config._attn_implementation == "qiattn"
    disable(model)
    assert "init_continuous_batching" not in vars(model)


def test_an_enabled_model_saves_as_a_plain_one(ids, tmp_path):
    model = build(attention="sdpa")
    expected = model(ids).logits
    enable(model, Config.paper())
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(ids).logits, expected)


def test_an_open_backend_sees_every_row_and_stays_open(ids):
    model = build()
    with open_backend("torch") as backend:
        enable(model, backend=backend)
        model(ids)
        disable(model)
        assert backend.counters().rows == 2 * 4 * ids.numel()
        assert backend.run([0.0]).tolist() == [1]


def test_a_backend_opened_by_name_is_closed_again(monkeypatch):
    backend = open_backend("torch")
    monkeypatch.setattr("qiattn.torch.huggingface.layers.open_backend", lambda name: backend)
    model = build()
    enable(model, backend="model")
    disable(model)
    with pytest.raises(DeviceError, match="closed"):
        backend.run([0.0])


@torch.enable_grad()
def test_only_the_torch_backend_trains(ids):
    model = build()
    enable(model, Config.paper())
    model(**padded(ids, "left"), labels=ids).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.model.layers[0].self_attn.q_proj.weight.grad.any()

    enable(model, Config.paper(), "model")
    loss = model(ids, labels=ids).loss
    with pytest.raises(InputError, match="no gradients"):
        loss.backward()


def test_attention_sinks_are_refused(ids):
    model = build("gpt_oss", num_key_value_heads=2, head_dim=8, num_local_experts=4)
    enable(model)
    with pytest.raises(InputError, match="attention sinks"):
        model(ids)


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_model_outside_the_attention_interface_is_refused(kind):
    with pytest.raises(InputError, match=r"ForCausalLM,? does not use transformers' attention"):
        enable(build(kind))


def test_a_model_with_one_part_outside_the_interface_is_refused_and_left_as_it_was(ids):
    model = build()
    model.part = build("bloom")
    expected = model(ids).logits
    with pytest.raises(InputError, match="BloomAttention"):
        enable(model, Config.paper())
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize(
    ("kind", "settings", "part"),
    [
        ("git", {"vision_config": SIZES}, "GitSelfAttention"),
        ("longt5", {}, "LongT5LocalAttention"),
        ("longt5", {"encoder_attention_type": "transient-global"}, "LongT5TransientGlobal"),
    ],
)
def test_attention_with_a_softmax_of_its_own_is_refused_by_name(kind, settings, part):
    with pytest.raises(InputError, match=f"^{part}"):
        enable(build(kind, hf.AutoModel, **settings), Config.paper())


def test_bridgetower_equals_eager_attention_and_is_switched_whole(ids):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2}
    text, vision = SIZES | sizes, sizes | {"image_size": 8, "patch_size": 4}
    model = build("bridgetower", hf.AutoModel, text_config=text, vision_config=vision, **sizes)
    images = torch.randn(2, 3, 8, 8)
    expected, seen = dict(model(ids, pixel_values=images)), model.vision_model(images)
    enable(model, SOFTMAX)
    assert_close(dict(model(ids, pixel_values=images)), expected, atol=1e-4, rtol=0)
    enable(model, Config.paper(threshold=0.1))
    assert not torch.allclose(model.vision_model(images), seen, atol=1e-3)
    disable(model)
    assert torch.equal(model.vision_model(images), seen)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("average", [False, True])
def test_torchs_multihead_attention_keeps_its_meaning(batch_first, batch, average):
    model = build()
    model.extra = torch.nn.MultiheadAttention(8, 2, bias=average, batch_first=batch_first).eval()
    query, key = (torch.randn((*batch, n, 8) if batch_first else (n, *batch, 8)) for n in (4, 6))
    options = {
        "key_padding_mask": torch.arange(6).expand(*batch, 6) > 4,
        "attn_mask": torch.ones(4, 6, dtype=torch.bool).triu(2),
        "average_attn_weights": average,
    }
    expected = model.extra(query, key, -key, **options)
    enable(model, SOFTMAX)
    assert_close(model.extra(query, key, -key, **options), expected)


def test_a_refused_call_keeps_the_earlier_setting(ids):
    model = build()
    enable(model, Config.paper())
    expected = model(ids).logits
    with pytest.raises(InputError, match="unknown backend 'fpga'"):
        enable(model, backend="fpga")
    with pytest.raises(InputError, match="config must be"):
        enable(model, "rtl")
    assert torch.equal(model(ids).logits, expected)


def test_a_plain_module_is_refused():
    with pytest.raises(InputError, match="qi_softmax"):
        enable(torch.nn.Linear(1, 1))
