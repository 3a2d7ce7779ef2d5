import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.image import imread
from transformers import AutoConfig, AutoModelForCausalLM

from qiattn import open_backend
from qiattn.backends.tap import Tap
from qiattn.cli import main
from qiattn.demo import question
from qiattn.demo.checked import Step, kind_of
from qiattn.demo.picture import fetched_by_layer
from qiattn.engine.tiles import Kind
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn_sim.engine import RtlEngine

STORY = "The lamp still burned, but the lens stood still. " * 2


@pytest.fixture
def demo(tiny_language_model, tmp_path, monkeypatch):
    monkeypatch.setattr("qiattn.demo.run.STORY", STORY)
    pictures = [f"--picture={tmp_path / 'head.png'}", f"--fetched-picture={tmp_path / 'map.png'}"]

    def run(*options, model=tiny_language_model):
        arguments = ["demo", model, *pictures, "--context=600", *options]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


@pytest.fixture
def model_like(tiny_language_model, tmp_path):
    """Makes the folder of another random model, with the same tokenizer."""

    def make(kind, **sizes):
        folder = shutil.copytree(tiny_language_model, tmp_path / "model")
        sizes |= {"vocab_size": 256, "num_hidden_layers": 2, "intermediate_size": 16}
        config = AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=None, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return str(folder)

    return make


def test_every_row_goes_through_the_core_and_is_checked(demo):
    result = demo("--json")
    report = json.loads(result.stdout)
    heads, tokens, decoded = 2, len(STORY), 23
    assert result.exit_code == 0
    assert report["rows_checked"] == heads * (3 * tokens + decoded)
    assert report["rows_differing"] == 0
    assert report["default"]["logits"] == heads * tokens * (tokens + 1) // 2
    assert 0 < report["default"]["rows_amplified"] < report["paper"]["rows_amplified"]
    assert report["default_perplexity"] == pytest.approx(report["softmax_perplexity"], rel=0.05)
    assert report["paper_perplexity"] != pytest.approx(report["softmax_perplexity"], rel=0.001)
    assert imread(report["picture"]).std() > 0.1


def test_one_wrong_bit_fails_the_demo(demo, monkeypatch):
    flips = [1]

    def flip_once(rows, config, result):
        if flips:
            result.probs.view(np.uint16)[3, 0] ^= flips.pop()

    def open_faulty(name, **options):
        backend = open_backend(name, **options)
        return Tap(backend, flip_once) if name == "rtl" else backend

    monkeypatch.setattr("qiattn.cli.demo.open_backend", open_faulty)
    result = demo()
    assert result.exit_code == 1
    assert "Simulated, 8 lanes" in result.stdout
    assert result.stderr.splitlines()[-1].startswith("Error: 1 of ")


def test_every_step_goes_through_the_engine_and_only_steps_are_counted(demo, monkeypatch):
    answer, kinds, cycles = RtlEngine.answer, [], []

    def watched(engine, requests):
        reply = answer(engine, requests)
        kinds.extend(kind_of(words) for _, words in requests)
        cycles.append(engine.counters()["cycles"])
        return reply

    monkeypatch.setattr(RtlEngine, "answer", watched)
    result = demo("--json")
    report = json.loads(result.stdout)["engine"]
    found, steps = report["answer"], report["answer"]["steps"]
    assert result.exit_code == 0
    assert kinds == [Kind.STORE] + steps * [Kind.STEP]
    assert (report["replies_checked"], report["replies_differing"]) == (len(kinds), 0)
    assert found["cycles"] == pytest.approx((cycles[-1] - cycles[0]) / steps)
    heads, width, tokens = 2, 8, found["context"] + (steps - 1) / 2
    assert 400 < tokens < 600
    assert found["dense_bytes"] == 2 * heads * width * tokens
    assert found["dense_cycles"] == pytest.approx(found["dense_bytes"] * 142.857 / 1575, rel=1e-5)
    assert 0 < found["fetched_share"] < 1
    assert not found["is_right"]  # the model is random
    assert imread(found["picture"]).std() > 0.1


def test_one_wrong_bit_from_the_engine_fails_the_demo(demo, monkeypatch):
    answer, flips = RtlEngine.answer, [1]

    def faulty(engine, requests):
        reply = answer(engine, requests)
        if flips and kind_of(requests[0].words) == Kind.STEP:
            reply[0][0] ^= flips.pop()
        return reply

    monkeypatch.setattr(RtlEngine, "answer", faulty)
    result = demo()
    assert result.exit_code == 1
    assert "replies, 1 differ" in result.stdout
    assert result.stderr.splitlines()[-1].startswith("Error: 1 of ")
    assert "replies from the engine" in result.stderr


def test_a_models_limit_shortens_the_context_and_a_large_group_is_read_once(demo, model_like):
    sizes = {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 1}
    result = demo("--json", model=model_like("llama", max_position_embeddings=300, **sizes))
    found = json.loads(result.stdout)["engine"]["answer"]
    assert found["context"] + found["steps"] <= 300
    layers, width, tokens = 2, 4, found["context"] + (found["steps"] - 1) / 2
    assert found["dense_bytes"] == 2 * layers * width * tokens


@pytest.mark.parametrize(
    ("kind", "sizes", "reason"),
    [("llama", {"head_dim": 144}, "up to 128 channels"), ("gemma2", {}, "soft-capping")],
)
def test_a_model_that_the_engine_cannot_serve_skips_it(
    demo, model_like, tmp_path, kind, sizes, reason
):
    heads = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    result = demo(model=model_like(kind, **heads, **sizes))
    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1].startswith("Skipped")
    assert reason in result.stdout
    assert not (tmp_path / "map.png").exists()


@pytest.mark.parametrize("most", [248, 2000, 20_000])
def test_the_prompt_fits_and_knows_where_its_fact_is(tiny_language_model, most):
    language_model = LanguageModel(tiny_language_model)
    ids, fact = question.make_prompt(language_model, most)
    decode = language_model.tokenizer.decode
    assert min(most - 250, len(question.TEXT)) < len(ids) <= most
    assert decode(ids[fact.start : fact.stop]) == f" {question.FACT}"
    assert fact.start < len(ids) / 4
    assert decode(ids).count(question.SECRET) == 1
    assert decode(ids).endswith(question.ANSWER_START)


def test_the_picture_has_a_row_for_each_cache():
    tiles = [(1, [[1, 0], [1, 1]]), (2, [[0, 0]]), (1, [[1, 0, 1], [0, 0, 1]]), (2, [[0, 1, 1]])]
    steps = [Step(cache, 0, np.array(fetched, bool), 0, 0, 0) for cache, fetched in tiles]
    assert fetched_by_layer(steps).tolist() == [[0.75, 0.25], [0, 0.5]]
