import numpy as np
import pytest
import torch
import transformers as hf

import qiattn
from qiattn import Config, InputError, Plan
from qiattn.quality.evaluate import Comparison
from qiattn.texts import STORY
from qiattn.torch import enable
from qiattn.torch.huggingface.language_model import LanguageModel
from running import invoke

LONG = STORY.replace(". ", ".\n") * 8


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(LONG, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def plan(tiny_language_model, text):
    path = text.with_name("plan.json")
    arguments = ["--text", text, "--context=64", "-o", path, "--json"]
    assert invoke("calibrate", tiny_language_model, *arguments)["interval"][1] < 0
    return path


@pytest.fixture
def evaluate(tiny_language_model, text):
    def run(*options, file=text, code=0):
        arguments = ["--text", file, "--context=64", "--windows=6", *options]
        return invoke("eval", tiny_language_model, *arguments, code=code)

    return run


def test_the_interval_covers_the_true_change_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        baseline = rng.normal(3, 1, 8)
        low, high = Comparison.of(baseline, baseline + rng.normal(0.1, 0.05, 8)).interval
        covered += low < np.expm1(0.1) < high
    assert 930 < covered < 970


def test_the_baseline_is_the_models_own_loss(tiny_language_model, tmp_path, evaluate):
    (tmp_path / "two.txt").write_text("ab" * 32 + "cd" * 32)
    loaded = LanguageModel(tiny_language_model)
    ids = loaded.encode("ab" * 32 + "cd" * 32).view(2, 64)
    found = evaluate("--iterations=0", "--json", file="two.txt")
    assert found["baseline"] == pytest.approx(loaded.model(ids, labels=ids).loss.exp().item(), 1e-5)
    assert abs(found["change"]) < 1e-5
    assert found["amplified"] == found["moved"] == [[0, 0]]


def test_heads_are_reported_and_drawn(evaluate, tmp_path):
    found = evaluate("--json", "--budget=0.1", "--limit=100")
    for amplified, moved in zip(*found["amplified"], *found["moved"], strict=True):
        assert 0 < moved < amplified < 1
    assert (tmp_path / "build/heads.png").read_bytes().startswith(b"\x89PNG")


def test_the_search_takes_the_models_context_and_reports_each_head(tiny_language_model, text):
    arguments = ["eval", tiny_language_model, "--text", text, "--level=20", "--limit=100"]
    found, said = invoke(*arguments, "--json"), invoke(*arguments)
    assert (found["context"], found["scored"], found["search"]) == (2048, 1024, {"level": 20})
    assert f"KL of {found['search_kl']:.5f} nats, and fetched {found['fetched_share']:.1%}" in said
    assert f"bfloat16  KL {found['bfloat16']['kl']:.5f}" in said
    assert all(f"{share:.1%}" in said for share in found["fetched"][0])
    assert "in a sample of 128" in said


def test_a_backend_is_searched_at_any_context(evaluate):
    found = evaluate("--backend=model", "--level=100", "--context=200", "--scored=8", "--json")
    assert found["search_kl"] > 0
    assert 0 < found["fetched_share"] < 0.9


def test_brief_gives_the_same_kl_and_no_picture(evaluate, tmp_path):
    brief = evaluate("--brief", "--json")
    assert (brief["bfloat16"], brief["amplified"]) == (None, [])
    assert "bfloat16" not in evaluate("--brief")
    assert not (tmp_path / "build").exists()
    assert brief["kl"] == evaluate("--json")["kl"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--search", "--context=513"], "up to 512 tokens whole"),
        (["--scored=64"], "1 to 63 to score, not 64"),
    ],
)
def test_what_cannot_be_measured_is_refused(evaluate, options, message):
    assert message in evaluate(*options, code=1)


def test_past_the_limit_it_fails(evaluate):
    change = 100 * evaluate("--order=fixed", "--limit=1000", "--json")["change"]
    assert "the limit is" in evaluate("--order=fixed", f"--limit={change - 0.1}", code=1)


def test_a_file_from_windows_gives_the_same_result(evaluate, tmp_path):
    (tmp_path / "saved.txt").write_bytes(LONG.replace("\n", "\r\n").encode("utf-8-sig"))
    assert evaluate("--json", file="saved.txt") == evaluate("--json")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "is empty"), (b"short", "too few for 2 windows"), ("é".encode("utf-16"), "not UTF-8")],
)
def test_a_bad_text_is_named(evaluate, tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    assert message in evaluate(file="bad.txt", code=1)


def test_a_plan_lowers_perplexity_on_every_backend(evaluate, plan):
    floating, fixed, rtl = (
        evaluate("--plan", plan, "--json", f"--backend={name}")
        for name in ("torch", "model", "rtl")
    )
    assert floating["change"] < 0
    assert fixed["perplexity"] == rtl["perplexity"] == pytest.approx(floating["perplexity"], 2e-3)


def test_a_plan_fits_its_model_in_any_type_and_under_any_head(tiny_language_model, plan):
    loaded, ids = Plan.load(plan), torch.arange(30)[None]
    base = hf.AutoModel.from_pretrained(tiny_language_model, dtype=torch.bfloat16)
    before = base(ids).last_hidden_state
    enable(base, loaded)
    assert not torch.equal(base(ids).last_hidden_state, before)
    for other in (hf.AutoModel.from_config(base.config), hf.GPT2Model(hf.GPT2Config(n_layer=1))):
        with pytest.raises(InputError, match="the plan was made for"):
            enable(other, loaded)


def test_a_plan_is_not_overwritten_or_mixed_with_settings(tiny_language_model, text, plan):
    assert "--force" in invoke("calibrate", tiny_language_model, "--text", text, "-o", plan, code=1)
    generate = ["generate", tiny_language_model, "A", "--max-new-tokens=2", "--plan", plan]
    assert invoke(*generate, "--json")["plan"]["calibration"]["context"] == 64
    assert "leave out --weight" in invoke(*generate, "--weight=1", code=1)


def test_a_plan_is_recommended_only_if_its_gain_is_shown(tiny_language_model, text, monkeypatch):
    def said(high):
        check = Comparison(
            windows=8, baseline=1, perplexity=1, change=-0.0048, interval=(-0.03, high)
        )
        empty = Plan(model="m", fingerprint="00", layers={"h.0": (Config(),)})
        monkeypatch.setattr("qiattn.quality.calibrate.calibrate", lambda *_: (empty, check))
        return invoke("calibrate", tiny_language_model, "--text", text, "--context=64", "--force")

    assert "Use it" in said(-0.001)
    assert "Use it" not in said(0.0198)


def test_an_encoder_is_judged_by_its_embeddings(tmp_path):
    words = np.random.default_rng(0).choice(STORY.split(), 1500)
    (tmp_path / "words.txt").write_text(" ".join(words))
    model = "sentence-transformers/all-MiniLM-L6-v2"
    arguments = [model, "--text", "words.txt", "--context=24", "--windows=48"]
    exact = invoke("eval", *arguments, "--iterations=0", "--json")
    assert (exact["same_neighbour"], exact["least_cosine"]) == (1, pytest.approx(1))
    assert "nearest neighbours changed" in invoke("eval", *arguments, "--order=fixed", code=1)
    assert "leave out --search" in invoke("eval", *arguments, "--search", code=1)
    assert "only qiattn eval takes" in invoke("calibrate", *arguments, code=1)


def test_what_cannot_be_scored_is_refused(tiny_language_model, text):
    hf.WhisperConfig().save_pretrained("whisper")
    assert "an encoder and a decoder" in invoke("eval", "whisper", "--text", text, code=1)
    hf.AutoModel.from_pretrained(tiny_language_model).save_pretrained("headless")
    assert "no weights for lm_head" in invoke("eval", "headless", "--text", text, code=1)


def test_the_context_limit_is_found_under_text_config(tiny_language_model):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    words = sizes | {"vocab_size": 256, "max_position_embeddings": 96, "num_key_value_heads": 2}
    config = hf.Gemma3Config(text_config=words, vision_config=sizes, mm_tokens_per_image=4)
    hf.Gemma3ForConditionalGeneration(config).save_pretrained("nested")
    hf.AutoTokenizer.from_pretrained(tiny_language_model).save_pretrained("nested")
    assert LanguageModel("nested").context == 96


VERSION_1 = (
    '{"format": "qiattn-plan", "version": 1, "model": "m", "fingerprint": "00", "layers": '
    '{"h.0": [{}, {"iterations": 2, "weight": 0.5, "order": "reversed"}]}, "calibration": {}}\n'
)


def test_version_1_opens_whole(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(VERSION_1)
    heads = Config(iterations=0, order="fixed"), Config(iterations=2, weight=0.5, order="reversed")
    assert qiattn.Plan.load(path) == Plan(model="m", fingerprint="00", layers={"h.0": heads})
    Plan.load(path).save(path)
    assert path.read_text() == VERSION_1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ("0.5", "5", "weight must be"),
        ('"format"', '"form"', "no 'format'"),
        (VERSION_1, "[1", "not a usable plan"),
    ],
)
def test_a_bad_plan_is_named(tmp_path, old, new, message):
    (tmp_path / "plan.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(InputError, match=message):
        Plan.load(tmp_path / "plan.json")
