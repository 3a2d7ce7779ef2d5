"""Models whose cache is kept behind a backend, which runs their decode steps."""

import copy
import gc
import pickle
import types

import numpy as np
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from other_device import other_device
from qiattn import Config, DeviceError, InputError, Plan, Search, open_backend
from qiattn.backends.model import ModelBackend
from qiattn.backends.tap import Tap
from qiattn.engine import formats
from qiattn.torch import disable, enable
from qiattn.torch.attention import sequence
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.mask import Mask
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.uploaded import Keeper, UploadedPages
from qiattn.torch.huggingface.interface import cache_argument
from qiattn.torch.huggingface.language_model import step
from qiattn.torch.huggingface.layers import fingerprint
from qiattn.torch.kernels.heads import Heads
from tiny_models import build

# Softmax is smooth, so the engine's rounding moves the logits only a little.
CONFIG, EXACT = Config(iterations=0), Search(0)
IDS = torch.randint(2, 50, (2, 400), generator=torch.Generator().manual_seed(0))
LAYERS = HEADS = 2
ON_THE_HOST = "decodes on the host"
pytestmark = pytest.mark.filterwarnings(f"error:.*(reads its whole cache|{ON_THE_HOST}|read back)")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def backend():
    with open_backend("model") as opened:
        yield opened


def models(backend, kind="llama", config=CONFIG, **sizes):
    """One that decodes through the backend, and the same one with a plain cache on the host."""
    pair = build(kind, **sizes), build(kind, **sizes)
    enable(pair[0], config, backend, search=EXACT)
    enable(pair[1], config)
    return pair


def decoded(model, cache, start, stop, mask=None):
    """The logits of these tokens, fed one at a time."""
    return torch.cat([fed(model, cache, at, at + 1, mask) for at in range(start, stop)], 1)


def fed(model, cache, start, stop, mask=None):
    options = {cache_argument(type(model)): cache}
    if mask is not None:
        options["attention_mask"] = mask[:, :stop]
    return model(IDS[:, start:stop], **options).logits


def begun(model, tokens=150, mask=None):
    """A cache of this many tokens, whose last was a decode step."""
    cache = hf.DynamicCache(config=model.config)
    fed(model, cache, 0, tokens - 1, mask)
    decoded(model, cache, tokens - 1, tokens, mask)
    return cache


def assert_near(found, expected):
    assert found.dtype == expected.dtype
    # These models' large weights turn the engine's error of 1.5% into as much as 4.5%.
    assert (found - expected).float().norm() < 0.06 * expected.float().norm()


def assert_alike(pair, run):
    assert_near(*(run(model) for model in pair))


def open_caches(backend):
    """Each of these small caches is one piece."""
    return len(backend.engine._held)


def steps_on(backend, run):
    """What ``run`` gives, and the tokens that each key/value head of each layer searched in it."""
    before = backend.counters().tokens_searched
    result = run()
    return result, (backend.counters().tokens_searched - before) / (LAYERS * HEADS)


def test_only_decode_steps_reach_the_backend_and_at_any_length(backend):
    model, plain = models(backend)
    prefill, cache = step(model, IDS[:, :5])
    assert_close(prefill, step(plain, IDS[:, :5])[0])
    found, searched = steps_on(backend, lambda: decoded(model, cache, 5, 8))
    assert_near(found, decoded(plain, step(plain, IDS[:, :5])[1], 5, 8))
    assert (searched, backend.counters().rows) == (2 * (6 + 7 + 8), 0)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}], ids=str)
def test_generation_with_left_padding(backend, kind, options):
    model, plain = models(backend, kind)
    mask = (torch.arange(125) >= torch.tensor([[70], [0]])).long()
    options = options | {"max_new_tokens": 6, "output_logits": True}
    found = model.generate(
        IDS[:, :125], attention_mask=mask, return_dict_in_generate=True, **options
    )
    # Rounding may change a choice, so the plain model is fed the tokens that these runs chose.
    mask = torch.cat([mask, mask[:, -5:]], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = plain(found.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits
    rows = found.get("beam_indices", torch.arange(2)[:, None].expand(2, 6))
    assert_near(torch.stack(found.logits, 1)[rows, torch.arange(6)], expected[:, -6:])
    assert backend.counters().tokens_searched > 0


def test_a_pipeline_searches(backend, tiny_language_model):
    pipeline = hf.pipeline("text-generation", tiny_language_model, device="cpu")
    enable(pipeline.model, backend=backend, search=Search(100))
    pipeline("The keeper lit the lamp. " * 8, max_new_tokens=3)
    assert 0 < backend.counters().tokens_fetched < backend.counters().tokens_searched == 2 * 403


def test_a_plan_gives_each_head_its_settings(backend, monkeypatch):
    names = [f"layers.{n}.self_attn" for n in range(2)]
    layers = {
        name: tuple(Config(iterations=4 * n + k) for k in range(4)) for n, name in enumerate(names)
    }
    plan = Plan(model="tiny", fingerprint=fingerprint(build(), layers), layers=layers)
    kind, seen = type(backend.open_cache(heads=1, width=8, capacity=1)), []
    attend = kind._attend_all
    monkeypatch.setattr(kind, "_attend_all", lambda _, *a: (seen.append(a[2]), attend(*a))[1])
    begun(models(backend, config=plan)[0], 10)
    assert seen == [layers[name] for name in names]


def bytes_reachable(root, backend):
    """Of all the arrays and tensors that an object keeps alive, apart from the backend's."""
    seen, waiting, total = {id(backend), id(backend.engine)}, [root], 0
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            total += each.untyped_storage().nbytes()
        elif isinstance(each, np.ndarray) and each.base is not None:
            waiting.append(each.base)
        elif isinstance(each, np.ndarray):
            total += each.nbytes
        else:
            waiting += gc.get_referents(each)
    return total


def test_the_host_keeps_no_second_copy_and_a_dropped_cache_is_freed(backend):
    model, _ = models(backend, head_dim=64)
    cache = step(model, IDS[:, :259])[1]
    token_bytes = LAYERS * len(IDS) * HEADS * 2 * 64 * 4
    assert bytes_reachable(cache, backend) > 259 * token_bytes
    for start, stop in ((259, 260), (260, 389), (389, 390)):
        fed(model, cache, start, stop)
        # What is left is the newest page, which has four tokens and then six.
        assert stop - start > 1 or bytes_reachable(cache, backend) < 10 * token_bytes
    assert open_caches(backend) == LAYERS * len(IDS)
    del cache
    assert open_caches(backend) == 0


def test_nothing_masked_reaches_the_backend(backend):
    model, plain = models(backend)
    mask = torch.ones_like(IDS)
    mask[0, :70] = mask[1, 100:110] = mask[1, 151] = 0
    cache = begun(model, mask=mask)
    found, searched = steps_on(backend, lambda: decoded(model, cache, 150, 153, mask))
    assert searched == sum(mask[:, :stop].sum() for stop in (151, 152, 153))
    assert_near(found, decoded(plain, begun(plain, mask=mask), 150, 153, mask))


def test_a_sequence_that_is_all_padding_so_far(backend):
    mask = (torch.arange(400) >= torch.tensor([[12], [0]])).long()
    assert_alike(models(backend), lambda each: decoded(each, begun(each, 10, mask), 10, 15, mask))


@pytest.mark.parametrize("hidden_later", [slice(0), slice(60, 140)], ids=["shown", "hidden"])
def test_a_mask_that_changes_for_earlier_tokens(backend, hidden_later):
    first, later = torch.ones_like(IDS), torch.ones_like(IDS)
    first[0, :100] = later[:, hidden_later] = 0
    with pytest.warns(UserWarning, match="the mask has changed"):
        assert_alike(
            models(backend), lambda each: decoded(each, begun(each, mask=first), 150, 153, later)
        )


def test_a_later_turn_leaves_the_earlier_pages_bits_alone(backend):
    model, plain = models(backend)
    cache, expected = begun(model), begun(plain)
    before = list(cache.layers[1].pages.tensors(0, 128))
    turn, searched = steps_on(backend, lambda: fed(model, cache, 150, 300))
    assert_near(turn, fed(plain, expected, 150, 300))
    assert searched == 0
    found, searched = steps_on(backend, lambda: decoded(model, cache, 300, 301))
    assert_near(found, decoded(plain, expected, 300, 301))
    assert searched == 2 * 301
    assert_close(list(cache.layers[1].pages.tensors(0, 128)), before, atol=0, rtol=0)


@pytest.mark.slow
def test_the_gateware_gives_the_fixed_point_models_logits_exactly():
    mask = (torch.arange(400) >= torch.tensor([[70], [0]])).long()

    def run(name):
        with open_backend(name) as backend:
            model = build()
            enable(model, backend=backend, search=Search(100))
            # The second sequence fills a page in the first turn's steps, and the first in the next.
            cache = begun(model, 191, mask)
            first = decoded(model, cache, 191, 194, mask)
            turn = fed(model, cache, 194, 260, mask)
            logits = torch.cat([first, turn, decoded(model, cache, 260, 264, mask)], 1)
            disable(model)
            return logits, backend.counters()

    (found, counters), (expected, _) = run("rtl"), run("model")
    assert torch.equal(found, expected)
    assert 0 < counters.tokens_fetched < counters.tokens_searched
    assert counters.cycles > counters.errors == 0


def test_growing_changes_no_bit(backend, monkeypatch):
    model, _ = models(backend)
    expected = decoded(model, begun(model, 100), 100, 131)
    monkeypatch.setattr(sequence, "_LEAST_SPARE", 1)
    cache = begun(model, 100)
    capacities = [cache.layers[0].pages._sequences[0].cache.capacity]
    assert torch.equal(decoded(model, cache, 100, 131), expected)
    assert [*capacities, cache.layers[0].pages._sequences[0].cache.capacity] == [128, 192]
    assert open_caches(backend) == LAYERS * len(IDS)


@pytest.mark.parametrize("kept", [0, 50, 128, 149, 155])
def test_cropping(backend, kept):
    mask = (torch.arange(400) >= torch.tensor([[60], [0]])).long()

    def run(model):
        cache = begun(model, mask=mask)
        fed(model, cache, 150, 160, mask)
        cache.crop(kept - 160)
        assert cache.get_seq_length() == kept
        return decoded(model, cache, kept, kept + 3, mask)

    assert_alike(models(backend), run)


def test_repeating_and_selecting_sequences(backend):
    def run(model):
        cache = begun(model)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 2]))
        return decoded(model, cache, 150, 153)

    assert_alike(models(backend), run)


def test_a_deep_copy_has_the_same_bits_and_a_pickle_needs_no_backend(backend):
    model, plain = models(backend)
    cache = begun(model)
    twin, pickled = copy.deepcopy(cache), pickle.dumps(cache)
    expected = decoded(model, cache, 150, 153)
    assert torch.equal(decoded(model, twin, 150, 153), expected)
    assert_near(decoded(model, pickle.loads(pickled), 150, 153), expected)
    backend.close()
    assert_near(decoded(plain, pickle.loads(pickled), 150, 153), expected)


def test_a_change_to_the_caches_tensors_takes_effect(backend):
    def run(model):
        cache = begun(model)
        cache.layers[0].values[:, :, :100] = 0
        return decoded(model, cache, 150, 152)

    assert_alike(models(backend), run)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_types(backend, dtype):
    pair = [each.to(dtype) for each in models(backend)]
    assert_alike(pair, lambda each: decoded(each, begun(each), 150, 153))
    assert backend.counters().tokens_searched > 0


def test_tensors_on_another_device(backend):
    def run(device):
        rows = torch.randn(2, 2, 2, 100, 8, generator=torch.Generator().manual_seed(0)).to(device)
        pages, query = UploadedPages(Pages(), Keeper(backend)), rows[0, :, :, :1]
        pages.append(*rows)
        call = Call(query, query, query, Mask(padding=rows[0, :, 0, :, 0] > 0), 0.3)
        output = pages.step(call, Heads(CONFIG), EXACT).output
        pages.select(torch.tensor([1, 0]).to(device))
        results = [output, *pages.tensors(0, 100)]
        assert all(each.device == torch.device(device) for each in results)
        return [each.cpu() for each in results]

    with other_device() as device:
        found = run(device)
    assert_close(found, run("cpu"), atol=0, rtol=0)


@pytest.mark.parametrize("then", ["nothing", "torch", "model"])
def test_caches_outlive_disable(then):
    model, plain = models("model")
    cache = begun(model)
    caches, opened = [cache, copy.deepcopy(cache)], cache.layers[0].pages.keeper.backend
    disable(model)
    assert open_caches(opened) == 0
    with pytest.raises(DeviceError, match="closed"):
        opened.run([[0.0]])
    if then != "nothing":
        enable(model, CONFIG, then, search=EXACT)
    for each in caches:
        assert_near(decoded(model, each, 150, 153), decoded(plain, begun(plain), 150, 153))


def test_a_copy_of_a_model_takes_over_a_cache_on_a_backend_of_its_own(backend):
    model, plain = models(backend)
    twin, cache = copy.deepcopy(model), begun(model)
    assert_near(decoded(twin, cache, 150, 153), decoded(plain, begun(plain), 150, 153))
    assert open_caches(backend) == 0 < open_caches(cache.layers[0].pages.keeper.backend)


def test_an_open_torch_backend_is_the_same_as_its_name_and_a_tap_passes_caches_on(backend):
    def run(given):
        model, _ = models(given)
        return decoded(model, begun(model), 150, 152)

    assert torch.equal(run(open_backend("torch")), run("torch"))
    assert torch.equal(run(Tap(backend)), run(backend))


def test_a_backend_that_keeps_no_cache_is_refused_at_once_and_closed(monkeypatch):
    model, closed = build(), []
    monkeypatch.setattr("qiattn.backends.model.ModelEngine", lambda: None)
    monkeypatch.setattr(ModelBackend, "close", lambda self: closed.append(self))
    with pytest.raises(InputError, match=r"search cannot run.*keeps no cache"):
        enable(model, backend="model", search=Search())
    assert (len(closed), model.config._attn_implementation) == (1, "eager")


@pytest.mark.parametrize(
    ("kind", "sizes", "reason", "reaches_backend"),
    [
        ("mistral", {"sliding_window": 70}, "no sliding window", False),
        ("qwen2", {"sliding_window": 70}, "no sliding window", True),
        ("llama", {"head_dim": 144}, "up to 128 channels", False),
        ("gemma2", {}, "soft-capping", False),
    ],
)
def test_what_the_engine_cannot_serve_stays_right_and_is_said_once(
    backend, kind, sizes, reason, reaches_backend
):
    pair = models(backend, kind, **sizes)
    with pytest.warns(UserWarning, match=reason) as said:
        assert_alike(pair, lambda each: decoded(each, begun(each), 150, 153))
    assert (len(said), backend.counters().rows) == (1, 0)
    assert (backend.counters().tokens_searched > 0) == reaches_backend


def test_a_refused_layer_with_no_kernel_runs_exactly(backend):
    pair = [each.double() for each in models(backend, "mistral", sliding_window=70)]
    with pytest.warns(UserWarning, match=ON_THE_HOST):
        assert_close(*(decoded(each, begun(each), 150, 153) for each in pair))


@pytest.mark.parametrize("limit", ["context", "memory", "magnitude"])
def test_a_cache_that_outgrows_the_engine_goes_on_on_the_host(backend, limit, monkeypatch):
    def full(_size):
        raise InputError("the engine's memory is full")

    monkeypatch.setattr(sequence, "_LEAST_SPARE", 1)
    model, plain = models(backend)
    cache, expected = begun(model, 100), begun(plain, 100)
    if limit == "context":
        monkeypatch.setattr(sequence, "MOST_TOKENS", 128)
        monkeypatch.setattr(formats, "MOST_TOKENS", 128)
    elif limit == "memory":
        monkeypatch.setattr(backend.engine, "allocate", full)
        assert type(copy.deepcopy(cache).layers[0].pages) is Pages
    else:
        for layer in (*model.model.layers, *plain.model.layers):
            layer.self_attn.v_proj.weight *= 1e6
    with pytest.warns(UserWarning, match=ON_THE_HOST) as said:
        found = decoded(model, cache, 100, 131)
    assert_near(found, decoded(plain, expected, 100, 131))
    assert (len(said), open_caches(backend)) == (1, 0)


def test_a_step_that_wants_weights_is_exact_and_the_next_is_on_the_backend(backend):
    model, plain = models(backend)
    cache, options = begun(model), {"output_attentions": True}
    with pytest.warns(UserWarning, match="weights"):
        found = model(IDS[:, 150:151], **{cache_argument(type(model)): cache}, **options)
    assert found.attentions[0].shape[-1] == 151
    after, searched = steps_on(backend, lambda: decoded(model, cache, 151, 152))
    assert_near(torch.cat([found.logits, after], 1), decoded(plain, begun(plain), 150, 152))
    assert searched == 2 * 152


def fail_after(backend, tiles):
    """The engine answers this many tiles, fails once, and then works again."""
    answer, countdown = backend.engine.answer, iter(range(tiles, -(1 << 30), -1))

    def answer_or_fail(requests):
        if not next(countdown):
            raise DeviceError("a bus error")
        return answer(requests)

    backend.engine.answer = answer_or_fail


@pytest.mark.parametrize(("tokens", "tiles"), [(1, 0), (1, 1), (5, 6)])
def test_a_cache_whose_step_failed_says_so_from_then_on(backend, tokens, tiles):
    model, _ = models(backend)
    cache, other = begun(model), begun(model)
    expected = decoded(model, copy.deepcopy(other), 150, 151)
    fail_after(backend, tiles)
    with pytest.raises(DeviceError, match="a bus error"):
        fed(model, cache, 150, 150 + tokens)
    assert torch.equal(decoded(model, other, 150, 151), expected)
    for _ in ("enabled", "disabled"):
        with pytest.raises(DeviceError, match=r"earlier step failed.*a bus error"):
            decoded(model, cache, 150, 151)
        disable(model)


def test_a_backend_that_fails_in_disable_stays_open_so_nothing_is_lost():
    model, plain = models("model")
    cache = begun(model)
    fail_after(cache.layers[0].pages.keeper.backend, 1)
    with pytest.warns(UserWarning, match="could not be read back"):
        disable(model)
    assert_near(decoded(model, cache, 150, 152), decoded(plain, begun(plain), 150, 152))


def test_tokens_of_another_shape_are_refused(backend):
    model, _ = models(backend)
    cache = begun(model)
    with pytest.raises(InputError, match="the cache holds tokens of"):
        step(model, IDS[:1, 150:151], cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [150, 150]


@torch.enable_grad()
@pytest.mark.parametrize("tokens", [1, 3])
def test_backward_is_an_error(backend, tokens):
    model, _ = models(backend)
    with pytest.raises(InputError, match="no gradients"):
        fed(model, begun(model), 150, 150 + tokens).sum().backward()


def test_a_cache_from_inference_mode_goes_on_outside_it(backend):
    model, _ = models(backend)
    with torch.inference_mode():
        cache = begun(model)
    assert torch.equal(decoded(model, cache, 150, 152), decoded(model, begun(model), 150, 152))
