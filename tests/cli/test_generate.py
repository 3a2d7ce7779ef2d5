import json

import pytest
from click.testing import CliRunner

from qiattn.cli import main
from qiattn.texts import STORY
from qiattn.torch.huggingface.language_model import LanguageModel


def generate(*arguments):
    return CliRunner().invoke(main, ["generate", *arguments], catch_exceptions=False)


def as_json(model, *options):
    return json.loads(generate(model, "Hello", "--max-new-tokens=8", "--json", *options).stdout)


def test_it_prints_the_prompt_and_its_continuation(tiny_language_model):
    result = generate(tiny_language_model, "Hello", "--max-new-tokens=8")
    assert result.stdout == f"Hello{as_json(tiny_language_model)['continuation']}\n"
    assert "8 tokens in" in result.stderr


def test_settings_reach_the_model(tiny_language_model):
    softmax = as_json(tiny_language_model, "--iterations=0")
    strong = as_json(tiny_language_model, "--order=fixed", "--weight=1")
    assert (strong["config"]["order"], strong["config"]["weight"]) == ("fixed", 1)
    assert strong["continuation"] != softmax["continuation"]


def test_sampling_follows_its_seed_and_its_limits(tiny_language_model):
    def text(*options):
        return as_json(tiny_language_model, *options)["continuation"]

    drawn = text("--temperature=5")
    assert text("--temperature=5") == drawn != text("--temperature=5", "--seed=1")
    assert text("--top-k=1") == text("--top-p=1e-6") == text("--temperature=0") == text() != drawn


def test_text_is_passed_on_as_it_comes_in_whole_characters(tiny_language_model):
    loaded, events = LanguageModel(tiny_language_model), []
    text, _ = loaded.generate("Hello", 60, lambda: events.append(None), on_text=events.append)
    ids = loaded.model.generate(loaded.encode("Hello"), max_new_tokens=60, do_sample=False)
    assert "".join(filter(None, events)) == text == loaded.tokenizer.decode(ids[0, 5:])
    assert any(events[:30])


def test_an_instruct_model_answers_a_question():
    arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"]
    assert "Paris" in generate(*arguments, "--chat", "--max-new-tokens=10").stdout
    assert "add --chat" in generate(*arguments).stderr


def test_the_search_reaches_the_model(tiny_language_model):
    def continued(*options):
        prompt = STORY[:900]
        return json.loads(generate(tiny_language_model, prompt, "--json", *options).stdout)

    plain, coarse = continued(), continued("--level=1e6")
    assert "search" not in plain
    assert coarse["search"] == {"level": 1e6}
    assert coarse["continuation"] != plain["continuation"]
    assert as_json(tiny_language_model, "--search")["search"] == {"level": 2}


def test_a_backend_that_searches_reports_the_share_fetched(tiny_language_model):
    arguments = [tiny_language_model, STORY[:200], "--backend=model", "--level=100"]
    found = json.loads(generate(*arguments, "--max-new-tokens=3", "--json").stdout)
    counters = found["counters"]
    assert (counters["rows"], counters["tokens_searched"]) == (0, 2 * (201 + 202))
    assert found["fetched_share"] == counters["tokens_fetched"] / counters["tokens_searched"] < 1
    said = generate(*arguments, "--max-new-tokens=3").stderr
    assert f"fetching {found['fetched_share']:.1%} of the cache on the model backend" in said


def test_the_core_and_its_model_write_the_same_text(tiny_language_model):
    rtl = as_json(tiny_language_model, "--backend=rtl", "--lanes=4", "--order=fixed")
    model = as_json(tiny_language_model, "--backend=model", "--lanes=4", "--order=fixed")
    assert rtl["continuation"] == model["continuation"]
    heads, queries = 2, len("Hello") + 7
    assert rtl["counters"]["rows"] == model["counters"]["rows"] == heads * queries
    assert rtl["counters"]["cycles"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hello", "--iterations=128"], "iterations must be"),
        (["Hello", "--backend=fpga"], "unknown backend 'fpga'"),
        (["Hello", "--lanes=4"], "no lanes"),
        (["Hello", "--backend=model", "--lanes=3"], "lanes"),
        (["Hello", "--max-new-tokens=2044"], "exceed the 2048"),
        (["Hello", "--level=-1"], "level must be"),
        (["Hello", "--chat"], "has no chat template"),
        ([""], "empty"),
    ],
)
def test_a_mistake_is_one_line(tiny_language_model, arguments, message):
    result = generate(tiny_language_model, *arguments)
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("folder", [".", "absent"])
def test_a_model_that_cannot_be_loaded_is_one_line(tmp_path, folder):
    result = generate(str(tmp_path / folder), "Hello")
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert f"cannot load the language model '{tmp_path / folder}'" in line
