"""Models that search, through transformers' own ways of decoding."""

import copy
import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from qiattn import Config, InputError, Plan, Search
from qiattn.search import search_reference
from qiattn.torch import disable, enable
from qiattn.torch.attention import pages as paging
from qiattn.torch.attention import searching
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.mask import Mask
from qiattn.torch.attention.seam import attend
from qiattn.torch.huggingface.interface import cache_argument
from qiattn.torch.huggingface.language_model import step
from qiattn.torch.huggingface.layers import fingerprint
from qiattn.torch.huggingface.switch import replaced
from qiattn.torch.kernels.heads import Heads
from tiny_models import build

CONFIG, SEARCH = Config.paper(), Search(20)
IDS = torch.randint(2, 50, (2, 700), generator=torch.Generator().manual_seed(0))
KINDS = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "mistral": {"sliding_window": 550},
    "qwen2": {"sliding_window": 70},
}
pytestmark = pytest.mark.filterwarnings("error:.*reads its whole cache")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def _always_searching(monkeypatch):
    monkeypatch.setattr(searching, "LONGEST_UNSEARCHED", 0)
    monkeypatch.setattr(searching, "MOST_FETCHED", 1)


def searching_model(kind="llama", search=SEARCH):
    model = build(kind, **KINDS[kind])
    enable(model, CONFIG, search=search)
    return model


def by_reference(_name, call):
    """The float64 search, on a plain cache."""
    if call.query.shape[2] > 1:
        return attend(call, Heads(CONFIG))
    queries, keys, values = (each.double().numpy() for each in call[:3])
    queries, outputs = queries.reshape(*keys.shape[:2], -1, keys.shape[3]), []
    for batch, group in np.ndindex(keys.shape[:2]):
        live = None if call.mask.padding is None else call.mask.padding[batch].numpy()
        own = queries[batch, group], keys[batch, group], values[batch, group]
        configs = [CONFIG] * len(own[0])
        outputs.append(search_reference(*own, configs, SEARCH, scale=call.scale, live=live).output)
    return Attended(torch.tensor(np.array(outputs)).view(call.query.shape).to(call.query.dtype))


def generated(model, padding=70, **options):
    mask = torch.ones_like(IDS[:, :636])
    mask[0, :padding] = 0
    torch.manual_seed(0)
    options |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 8}
    found = model.generate(IDS[:, :636], attention_mask=mask, **options)
    return found.sequences, torch.stack(found.logits)


def decoded(model, cache, start, stop):
    return torch.cat([step(model, IDS[:, at : at + 1], cache)[0] for at in range(start, stop)], 1)


@pytest.mark.usefixtures("_always_searching")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}], ids=str)
def test_generation_equals_the_references(kind, options):
    model = searching_model(kind)
    found = generated(model, **options)
    enable(model, CONFIG)
    assert (generated(model, **options)[1] - found[1]).abs().max() > 1e-2
    with replaced(model, by_reference):
        assert_close(found, generated(model, **options), atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2, "num_return_sequences": 2}, {"padding": 0}], ids=str
)
def test_level_0_generates_what_a_plain_cache_does(kind, options):
    model = searching_model(kind, Search(0))
    found = generated(model, **options)
    enable(model, CONFIG)
    assert_close(found, generated(model, **options), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_drafts_that_are_checked_and_cropped(kind):
    model, options = searching_model(kind, Search(0)), {"max_new_tokens": 20, "eos_token_id": 0}
    expected = model.generate(IDS[:1, :630], **options)
    with warnings.catch_warnings(action="ignore"):  # a window that records its past is not paged
        assert torch.equal(
            model.generate(IDS[:1, :630], prompt_lookup_num_tokens=3, **options), expected
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.usefixtures("_always_searching")
def test_half_types(dtype):
    model = searching_model().to(dtype)
    found = decoded(model, step(model, IDS[:, :638])[1], 638, 642)
    with replaced(model, by_reference):
        expected = decoded(model, step(model, IDS[:, :638])[1], 638, 642)
    assert (found - expected).abs().mean() < 10 * torch.finfo(dtype).eps


@pytest.mark.usefixtures("_always_searching")
@pytest.mark.parametrize("kind", KINDS)
def test_a_second_turn_copies_and_looking_inside_change_nothing(kind):
    model = searching_model(kind)
    expected = decoded(model, step(model, IDS[:, :660])[1], 660, 664)

    def after(*turns, cache=None, then=lambda cache: cache):
        for start, stop in zip((0, *turns), turns, strict=False):
            cache = step(model, IDS[:, start:stop], cache)[1]
        return decoded(model, then(cache), 660, 664)

    def looked_into(cache):
        assert cache.layers[0].keys.shape == cache.layers[0].values.shape
        return cache

    assert_close(after(100, 590, 660), expected, atol=1e-3, rtol=0)
    assert torch.equal(after(660, then=copy.deepcopy), expected)
    assert_close(after(660, then=looked_into), expected)
    assert torch.equal(after(660, cache=hf.DynamicCache(config=model.config)), expected)


@pytest.mark.usefixtures("_always_searching")
@pytest.mark.parametrize("kept", [639, 640, 641, 500])
def test_what_was_cropped_leaves_no_trace(kept):
    model = searching_model()
    expected = decoded(model, step(model, IDS[:, :kept])[1], kept, kept + 3)
    cache = step(model, torch.cat([IDS[:, :kept], IDS.flip(1)[:, kept:]], 1), hf.DynamicCache())[1]
    decoded(model, cache, 0, 5)
    cache.crop(kept - 705)
    assert_close(decoded(model, cache, kept, kept + 3), expected, atol=1e-3, rtol=0)


def test_a_change_to_the_caches_tensors_takes_effect():
    found = []
    for model in (searching_model(search=Search(0)), searching_model(search=None)):
        cache = step(model, IDS[:, :100])[1]
        cache.layers[0].values[:, :, :50] = 0
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0]))
        found.append(decoded(model, cache, 100, 102))
    assert_close(*found, atol=1e-4, rtol=0)


def test_pages_are_coded_once_never_move_and_cost_little(monkeypatch):
    coded, code = [], paging.code_pages
    monkeypatch.setattr(paging, "code_pages", lambda k, *a: (coded.append(k.shape[2]), code(k, *a)))
    pages, rows = paging.Pages(), torch.ones(1, 3, 4000, 64, dtype=torch.float16)
    pages.append(rows, rows)
    addresses = pages.table[:63].clone()
    for _ in range(300):
        pages.append(rows[:, :, :1], rows[:, :, :1])
    assert sum(coded) == 4300 // 64
    assert torch.equal(pages.table[:63], addresses)
    assert pages.nbytes < 1.15 * 2 * rows.nbytes * 4300 / 4000


def test_a_window_frees_its_old_pages():
    pages, rows = paging.Pages(window=1024), torch.ones(1, 1, 9000, 64)
    for tokens in (9000, *[1] * 700):
        pages.append(rows[:, :, :tokens], rows[:, :, :tokens])
        assert pages.nbytes < 1.2 * 2 * rows[:, :, :1024].nbytes


@pytest.mark.parametrize("tokens", [512, 513])
def test_a_short_context_or_a_flat_head_is_read_whole(tokens):
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, 1, 2, 600, 16, generator=generator)
    query = torch.randn(1, 2, 1, 16, generator=generator) * torch.tensor([0.1, 4]).view(2, 1, 1)
    pages, call = paging.Pages(), Call(query, query, query, Mask(), 0.25)
    pages.append(keys[:, :, :tokens], values[:, :, :tokens])
    for _ in range(2):
        counts = searching.quickest_step(call, pages, Heads(CONFIG), Search(), tokens).counts.sum(0)
        assert (counts[0] == tokens).tolist() == [True, tokens == 512]
    assert tokens == 512 or pages.read_whole.tolist() == [[True, False]]


@pytest.mark.usefixtures("_always_searching")
def test_padding_changes_no_bit():
    model, mask = searching_model(), torch.arange(640).expand(2, -1) >= 100
    outputs = []
    for ids in (IDS[:, :640], torch.where(mask, IDS[:, :640], 7)):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        outputs.append(
            torch.stack(model.generate(ids, attention_mask=mask.long(), **options).logits)
        )
    assert torch.equal(*outputs)


def test_a_plan_gives_each_head_its_settings():
    model = build()
    layers = {f"layers.{n}.self_attn": (CONFIG, Config(iterations=0)) * 2 for n in range(2)}
    plan = Plan(model="tiny", fingerprint=fingerprint(model, layers), layers=layers)
    enable(model, plan)
    expected = generated(model)
    enable(model, plan, search=Search(0))
    assert_close(generated(model), expected, atol=2e-4, rtol=0)


def test_a_pipeline_searches(tiny_language_model, monkeypatch):
    levels, search_step = [], searching.search_step
    monkeypatch.setattr(
        searching, "search_step", lambda *a, **k: (levels.append(a[3]), search_step(*a, **k))[1]
    )
    pipeline = hf.pipeline("text-generation", tiny_language_model, device="cpu")
    enable(pipeline.model, search=Search(3))
    pipeline("a" * 600, max_new_tokens=3)
    assert levels == [3, 3]


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gemma2", {}, "soft-capping"),
        ("llama", {"cache_implementation": "static"}, "default cache"),
        ("llama", {"output_attentions": True}, "weights"),
    ],
)
def test_what_it_cannot_serve_runs_exactly_and_says_so_once(kind, options, reason):
    model = build(kind)
    enable(model, CONFIG)
    expected = generated(model, **options)
    enable(model, CONFIG, search=SEARCH)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert_close(generated(model, **options), expected, atol=1e-4, rtol=0)
    assert sum("whole cache" in str(each.message) for each in caught) == 1


def test_an_encoder_decoders_self_attention_is_paged():
    model = build("bart", hf.AutoModelForSeq2SeqLM, decoder_layers=1, forced_eos_token_id=None)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    enable(model, CONFIG)
    expected = model.generate(IDS[:, :9], **options).logits
    enable(model, CONFIG, search=SEARCH)
    with pytest.warns(UserWarning, match="encoder_attn"):
        assert_close(model.generate(IDS[:, :9], **options).logits, expected, atol=1e-4, rtol=0)


def test_disable_undoes_it_all_and_a_paged_cache_still_works():
    model = build(attention="sdpa")
    expected = decoded(model, step(model, IDS[:, :600])[1], 600, 602)
    enable(model, Config(iterations=0), search=SEARCH)
    twin, paged = copy.deepcopy(model), step(model, IDS[:, :600])[1]
    for each in (model, twin):
        disable(each)
        assert not any(module._forward_pre_hooks for module in each.modules())
        assert type(step(each, IDS[:, :9])[1].layers[0]) is hf.DynamicLayer
    assert_close(decoded(model, paged, 600, 602), expected, atol=1e-4, rtol=0)


@torch.enable_grad()
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_loop_with_gradients_on_searches_but_only_training_has_them(tokens):
    model = searching_model()

    def loss():
        cache = {cache_argument(type(model)): model(IDS[:, :600], use_cache=True)[1]}
        return model(IDS[:, 600 : 600 + tokens], **cache).logits.sum()

    with pytest.raises(InputError, match="search has no gradients"):
        loss().backward()
    model.train()
    with warnings.catch_warnings(action="ignore"):
        loss().backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.any()


def test_a_cache_from_inference_mode_goes_on_outside_it():
    model = searching_model()
    with torch.inference_mode():
        cache = step(model, IDS[:, :630])[1]
        first = decoded(model, cache, 630, 635)
    found = torch.cat([first, decoded(model, cache, 635, 645)], 1)
    assert torch.equal(found, decoded(model, step(model, IDS[:, :630])[1], 630, 645))


def test_a_bad_request_is_named():
    with pytest.raises(InputError, match=r"qiattn\.Search"):
        enable(build(), search=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_paged", [False, True])
def test_a_compiled_model_runs_exactly_and_says_so(is_paged):
    model = searching_model(search=None)
    expected = decoded(model, step(model, IDS[:, :600])[1], 600, 601)
    plain = step(model, IDS[:, :600])[1]
    enable(model, CONFIG, search=SEARCH)
    cache = step(model, IDS[:, :600])[1] if is_paged else plain
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=not is_paged)
    with pytest.warns(UserWarning, match="compiled model reads its whole cache"):
        assert_close(decoded(model, cache, 600, 601), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("search", [None, SEARCH])
@pytest.mark.parametrize("shape", [(3, 1, 1, 601), (2, 1, 1, 300)])
def test_a_mask_of_the_wrong_shape_never_reaches_a_kernel(search, shape):
    model = searching_model(search=search)
    options = {cache_argument(type(model)): step(model, IDS[:, :600])[1]}
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="size"):
        model(IDS[:, 600:601], attention_mask=torch.ones(shape, dtype=torch.bool), **options)


def test_layers_that_are_made_as_they_are_needed_are_paged_too():
    cache = step(searching_model(), IDS[:, :9], hf.DynamicCache())[1]
    assert [layer.pages.length for layer in cache.layers] == [9, 9]
