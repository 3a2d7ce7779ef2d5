"""Each figure of an evaluation, against the slow and plain way to get it."""

import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy, kl_div

from qiattn import Config, Search, open_backend
from qiattn.quality import amplified, predictions
from qiattn.quality.evaluate import evaluate
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.mask import Mask
from qiattn.torch.huggingface.language_model import step
from qiattn.torch.huggingface.switch import enabled

CONFIG, SEARCH = Config(budget=0.2), Search(level=20)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def built(kind, **sizes):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(kind(**SIZES | sizes)).eval()


def random_windows(context):
    return torch.randint(64, (2, context), generator=torch.Generator().manual_seed(0))


def whole(model, windows, scored):
    return model(windows).logits[:, -scored - 1 : -1]


def token_by_token(model, windows, scored):
    _, cache = step(model, windows[:, : -scored - 1])
    tokens = windows[:, -scored - 1 : -1].split(1, 1)
    return torch.cat([step(model, token, cache)[0] for token in tokens], 1)


def kl(reference, other):
    reference, other = (each.double().log_softmax(-1).flatten(0, 1) for each in (reference, other))
    return kl_div(other, reference, log_target=True, reduction="batchmean").item()


def top1(reference, other):
    return (reference.argmax(-1) == other.argmax(-1)).double().mean().item()


def perplexity(logits, windows):
    return cross_entropy(logits.mT, windows[:, -logits.shape[1] :]).exp().item()


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (hf.LlamaConfig, {}),
        (hf.LlamaConfig, {"head_dim": 6}),
        (hf.MistralConfig, {"sliding_window": 600}),
    ],
)
def test_the_search_scores_what_a_decoding_loop_gives(kind, sizes):
    model, windows, scored = built(kind, **sizes), random_windows(800), 80
    found = evaluate(model, windows, CONFIG, search=SEARCH, scored=scored, brief=True)
    unmodified = whole(model, windows, scored)
    with enabled(model, CONFIG):
        unsearched = whole(model, windows, scored)
    with enabled(model, CONFIG, search=SEARCH):
        decoded = token_by_token(model, windows, scored)
    assert found.comparison.baseline == pytest.approx(perplexity(unmodified, windows), 1e-4)
    assert found.comparison.perplexity == pytest.approx(perplexity(decoded, windows), 1e-4)
    assert found.kl == pytest.approx(kl(unmodified, decoded), 1e-2)
    assert found.top1 == top1(unmodified, decoded)
    assert found.search_kl == pytest.approx(kl(unsearched, decoded), 1e-2)
    assert found.search_kl > 1e-4
    assert found.fetched_share == pytest.approx(torch.tensor(found.fetched).mean().item())
    assert 0 < found.fetched_share < 0.9


def test_a_backend_scores_its_own_decoding_against_the_hosts_floating_point():
    model, windows, scored = built(hf.LlamaConfig), random_windows(200), 20
    with open_backend("model") as backend:
        found = evaluate(model, windows, CONFIG, backend, search=SEARCH, scored=scored, brief=True)
        counters = backend.counters()
    with enabled(model, CONFIG):
        unsearched = whole(model, windows, scored)
    with enabled(model, CONFIG, "model", SEARCH):
        decoded = token_by_token(model, windows, scored)
    assert found.comparison.perplexity == pytest.approx(perplexity(decoded, windows), 2e-3)
    assert found.search_kl == pytest.approx(kl(unsearched, decoded), 5e-2)
    assert found.fetched_share == counters.tokens_fetched / counters.tokens_searched < 0.9
    assert counters.rows == 0


def test_layers_that_cannot_be_searched_are_exact_and_said_once():
    model, windows = built(hf.Gemma2Config), random_windows(600)
    with pytest.warns(UserWarning, match="the search cannot serve soft-capping") as said:
        found = evaluate(model, windows, CONFIG, search=SEARCH, brief=True)
    assert len(said) == 1
    assert (found.scored, found.search_kl, found.fetched) == (300, 0, [[1, 1], [1, 1]])


def test_blocks_keep_what_a_model_does_after_its_output_layer(monkeypatch):
    monkeypatch.setattr(predictions, "_BLOCK_LOGITS", 7 * 64)
    model, windows = built(hf.GraniteConfig, logits_scaling=3.0), random_windows(40)
    found = evaluate(model, windows, CONFIG)
    unmodified = whole(model, windows, 39)
    with enabled(model, CONFIG):
        tried = whole(model, windows, 39)
    assert found.comparison.perplexity == pytest.approx(perplexity(tried, windows), 1e-5)
    assert found.kl == pytest.approx(kl(unmodified, tried), 1e-2)
    assert found.search_kl is found.fetched_share is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_yardstick_is_the_model_as_loaded_in_bfloat16(dtype, tmp_path):
    built(hf.LlamaConfig).bfloat16().save_pretrained(tmp_path)
    model, precise, rounded = (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=each)
        for each in (dtype, torch.float32 if dtype == torch.bfloat16 else dtype, torch.bfloat16)
    )
    windows = random_windows(400)
    found = evaluate(model, windows, CONFIG).bfloat16
    logits = [each(windows[:, :-1]).logits for each in (precise, rounded)]
    assert found.kl == pytest.approx(kl(*logits), 1e-2)
    assert found.top1 == pytest.approx(top1(*logits), abs=0.003)
    assert {each.dtype for each in model.parameters()} == {dtype}


CAUSAL = torch.ones(1, 1, 50, 50, dtype=torch.bool).tril()
SPANS = torch.tensor([[[0, row + 1] for row in range(50)]], dtype=torch.int32)


@pytest.mark.parametrize(
    ("mask", "biases"),
    [
        (Mask(causal_offset=0, window=20), ()),
        (Mask(spans=SPANS), ()),
        (Mask(rows=lambda rows: CAUSAL[:, :, rows]), ()),
        (Mask(), (CAUSAL.float().log(),)),
    ],
)
def test_rows_count_the_same_in_runs_as_together(mask, biases):
    torch.manual_seed(0)
    call = Call(*torch.randn(3, 1, 2, 50, 8), mask, 1.0, biases=biases)
    together = amplified.count_amplified(call, CONFIG, [range(50)])
    in_runs = amplified.count_amplified(call, CONFIG, [range(13), range(13, 30), range(30, 50)])
    assert together.all()
    torch.testing.assert_close(in_runs, together, rtol=1e-4, atol=0)
