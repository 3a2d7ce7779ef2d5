import copy

import numpy as np
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from qiattn import Config, DeviceError, InputError, open_backend, reference
from qiattn.torch import disable, enable
from qiattn.torch.masks import LazyMask, blockwise_mask

SOFTMAX = Config(iterations=0)
# Large weights give peaked attention, so that rows are amplified.
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {"num_key_value_heads": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 4},
    "phi3": {"num_key_value_heads": 2, "sliding_window": 6},
    "qwen2": {
        "num_key_value_heads": 2,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "attn_logit_softcapping": 0.5},
}
every_decoder = pytest.mark.parametrize("kind", DECODERS)
every_backend = pytest.mark.parametrize("backend", ["torch", "model", "rtl"])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def ids():
    return torch.randint(2, 50, (2, 12), generator=torch.Generator().manual_seed(0))


def build(kind="llama", auto=hf.AutoModelForCausalLM, attention="eager", **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SIZES | DECODERS.get(kind, {}) | settings)
    return auto.from_config(config, attn_implementation=attention).eval()


def padded(ids, side):
    mask = torch.ones_like(ids)
    mask[0, {"none": slice(0), "left": slice(3), "right": slice(-3, None)}[side]] = 0
    return {"input_ids": ids, "attention_mask": mask}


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
    monkeypatch.setattr("qiattn.torch.attention._CPU_BLOCK", 1)
    monkeypatch.setattr("qiattn.torch.attention._LEAST_QUERIES", 5)
    monkeypatch.setattr("qiattn.torch.masks._LARGEST_WHOLE", 0)


@every_decoder
@pytest.mark.usefixtures("_as_if_long")
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_blocks_and_lazy_masks_give_eager_attentions_weights(kind, side, ids):
    model, batch = build(kind), padded(ids, side)
    real = batch["attention_mask"].bool()
    expected = model(**batch, output_attentions=True).attentions
    enable(model, SOFTMAX)
    found = model(**batch, output_attentions=True).attentions
    for ours, eager in zip(found, expected, strict=True):
        assert_close(ours.transpose(1, 2)[real], eager.transpose(1, 2)[real], atol=1e-4, rtol=0)


@pytest.mark.usefixtures("_as_if_long")
def test_a_lazy_mask_holds_no_rows_but_acts_as_the_whole():
    real = torch.tensor([[False, True, True]])
    mask = blockwise_mask(1, 3, 3, attention_mask=real)
    assert isinstance(mask, LazyMask)
    assert torch.equal(~~mask[0, 0], torch.ones(3, 3).tril().bool() & real)
    assert blockwise_mask(1, 3, 3) is None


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
    cache = model(ids[:, :6]).past_key_values
    pieces = [model(piece, cache=cache).logits for piece in ids[:, 6:].split([3, 1, 2], 1)]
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
    assert_close(model(**batch, output_attentions=True).attentions[0], expected, atol=1e-2, rtol=0)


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
    monkeypatch.setattr("qiattn.torch.switch.open_backend", lambda name: backend)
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
    with pytest.raises(InputError, match="ForCausalLM does not use transformers' attention"):
        enable(build(kind))


def test_a_model_with_one_part_outside_the_interface_is_refused_and_left_as_it_was(ids):
    model = build()
    model.part = build("bloom")
    expected = model(ids).logits
    with pytest.raises(InputError, match="BloomForCausalLM"):
        enable(model, Config.paper())
    assert torch.equal(model(ids).logits, expected)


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
