"""``qiattn bench`` with the search, and the prefill that long prompts share."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from transformers import MistralConfig, MistralForCausalLM

from qiattn import Config, Search
from qiattn.runs.store import Run
from qiattn.search import PAGE
from qiattn.testbed.decoding import Prefix
from qiattn.testbed.workloads import PRESETS
from qiattn.texts import STORY
from qiattn.torch.huggingface.language_model import step
from qiattn.torch.huggingface.switch import enabled
from running import invoke


@pytest.fixture
def run_bench(tiny_language_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = ["--prompt-tokens=1800", "--new-tokens=3", "--requests=3", "--warm-up=1", "-o", "run"]
    return lambda *more, code=0: invoke("bench", tiny_language_model, *small, *more, code=code)


def test_a_long_prompt_is_prefilled_once_for_each_variant(run_bench, calls):
    Path("text").write_text(2 * STORY)
    found = run_bench("--level=3", "--text=text", "--json")
    assert calls.fed == [600, 1784] * 2 + [16, 1, 1] * 2 * 4
    assert calls.searched == [(3, 1801), (3, 1802)] * 4
    assert (found["search"], found["prompt_repeated"]) == ({"level": 3}, False)
    assert (Run.load(Path("run")).samples()["model_s"] > 0).all()
    output = invoke("report", "run")
    assert "searching at level 3" in output
    for shown in (output, Path("report.html").read_text("utf-8")):
        assert "first 1,784 tokens were prefilled once" in shown


@pytest.mark.parametrize("option", ["--workload=mine.toml", "--trace=trace.csv"])
def test_a_limit_on_the_prefill_or_unequal_prompts_share_none(run_bench, calls, option):
    Path("mine.toml").write_text('limit_ms = 9\nallowed_percent = 1\nmeasure = "first_token"')
    Path("trace.csv").write_text("time_s,prompt_tokens\n0,1800\n1,1700\n2,1750\n")
    output = run_bench(option)
    assert sum(tokens >= 1700 for tokens in calls.fed) == 2 * 4
    assert "prefilled once" not in output
    assert "text was repeated" in output


def test_a_search_that_cannot_act_or_run_says_so(run_bench):
    assert "only on the torch" in run_bench("--search", "--backend=model", code=1)
    assert "cannot read none.txt" in run_bench("--text=none.txt", code=1)
    assert "not searched" in run_bench("--search", "--prompt-tokens=100")


@pytest.mark.parametrize("name", ["long-4k", "long-8k", "long-16k"])
def test_a_decode_step_of_each_long_request_fills_a_page(name):
    workload = PRESETS[name]
    lengths = range(workload.prompt_tokens + 1, workload.prompt_tokens + workload.new_tokens)
    assert sum(length % PAGE == 0 for length in lengths) == 1


@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize("search", [None, Search(64)])
@torch.no_grad()
def test_a_reused_prefill_remembers_no_earlier_request(window, search):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = MistralConfig(**sizes, **heads, sliding_window=window, initializer_range=0.5)
    model, ids = MistralForCausalLM(config).eval(), torch.randint(64, (2, 900))

    def continued(cache, start):
        """Long enough to fill the page that the prefix ends in."""
        step(model, ids[:, start : start + 70], cache)
        return step(model, ids[:, start + 70 : start + 71], cache)[0]

    with enabled(model, Config(), search=search) if search else nullcontext():
        prefix = Prefix(model, ids[:, :700])
        continued(prefix.cache(), 800)
        expected = continued(step(model, ids[:, :700])[1], 700)
        torch.testing.assert_close(continued(prefix.cache(), 700), expected)
