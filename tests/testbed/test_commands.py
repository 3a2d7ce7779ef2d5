"""``qiattn bench``, and the runs that it stores."""

import json
import threading
from pathlib import Path

import pandas as pd
import pytest
import torch

from qiattn import InputError, open_backend
from qiattn.runs.store import Run, unused_folder
from qiattn.service.server import Server
from qiattn.testbed import bench
from qiattn.testbed.summary import PARTS, summarise
from qiattn.torch.huggingface.language_model import LanguageModel
from running import invoke


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_bench(tiny_language_model):
    small = ["--prompt-tokens=20", "--new-tokens=3", "--requests=4", "--warm-up=1", "-o", "run"]
    return lambda *more, code=0: invoke("bench", tiny_language_model, *small, *more, code=code)


@pytest.fixture
def address():
    with Server(port=0) as server, open_backend("model") as backend:
        thread = threading.Thread(target=server.run, args=(backend, "model"))
        thread.start()
        yield server.address
        server.stop()
        thread.join(30)


@pytest.mark.parametrize(
    ("backend", "basis", "parts"),
    [
        ("torch", "measured", {"model", "core"}),
        ("rtl", "simulator", {"model", "packing", "core"}),
        ("tcp", "measured", {"model", "packing", "link", "core"}),
    ],
)
def test_time_is_split_into_parts_that_add_up(run_bench, address, backend, basis, parts):
    found = run_bench("--json", "--backend", address if backend == "tcp" else backend)
    assert (found["basis"], found["requests"]) == (basis, 4)
    spent = {part for part, seconds in found["variants"]["qiattn"]["parts_s"].items() if seconds}
    assert spent - {"queue"} == parts
    samples = pd.read_json("run/samples.jsonl", lines=True)
    assert samples["variant"].tolist() == ["softmax", "qiattn"] * 4
    assert samples["arrival_s"][::2].tolist() == samples["arrival_s"][1::2].tolist()
    assert (samples[[f"{part}_s" for part in PARTS]] >= 0).all(axis=None)
    total = sum(samples[f"{part}_s"] for part in PARTS)
    assert total.tolist() == pytest.approx((3 * samples["latency_s"]).tolist())


def test_a_simulators_time_is_called_that(run_bench):
    text = run_bench("--backend=rtl")
    assert "not a board's times" in text
    assert "in core" not in text


def test_a_trace_sets_the_arrivals_and_sizes(run_bench, tmp_path):
    (tmp_path / "trace.csv").write_text("time_s,new_tokens\n0,2\n0,5\n900,\n")
    run_bench("--trace=trace.csv")
    samples = Run.load(tmp_path / "run").samples().query("variant == 'qiattn'")
    assert samples["between_tokens_s"].map(len).tolist() == [1, 4, 2]
    assert samples["wait_s"].tolist() == [0, samples["service_s"].iloc[0], 0]


def test_the_timed_loop_generates_what_the_model_does(tiny_language_model):
    model, prompt, fed = LanguageModel(tiny_language_model).model, torch.arange(9)[None], []
    expected = model.generate(prompt, max_new_tokens=5, do_sample=False)
    model.register_forward_pre_hook(lambda _, arguments: fed.append(arguments[0]))
    assert len(bench.generate(model, prompt, 6)) == 6
    assert torch.equal(torch.cat(fed, 1), expected)


def test_an_interrupted_run_keeps_what_it_has(run_bench, tmp_path, monkeypatch):
    calls, real = iter(range(99)), bench.generate

    def generate(*arguments):
        if next(calls) == 2 + 2 * 3 + 1:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(bench, "generate", generate)
    assert "What finished is in run" in run_bench(code=1)
    with (tmp_path / "run/samples.jsonl").open("a") as file:
        file.write('{"variant": "soft')
    run = Run.load(tmp_path / "run")
    assert (run.complete, summarise(run.samples(), 50).requests) == (False, 3)
    assert "holds a run already" in run_bench(code=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt-tokens=2047"], "exceeds the 2048"),
        (["--batch=0"], "batch must be"),
        (["--rate=1", "--load=1"], "one of --rate"),
        (["--burst=0.5"], "burst size"),
        (["--trace=none.csv"], "cannot read none.csv"),
    ],
)
def test_bad_options_leave_no_run(run_bench, tmp_path, options, message):
    assert message in run_bench(*options, code=1)
    assert not (tmp_path / "run").exists()


def test_version_1_opens_whole(tmp_path):
    stored = {"kind": "sweep", "basis": "measured", "settings": {"a": 1}, "machine": {"b": "c"}}
    stored |= {"started": "2027-01-04T00:00:00Z", "details": {"d": 2}, "complete": True}
    (tmp_path / "run.json").write_text(json.dumps({"format": "qiattn-run", "version": 1} | stored))
    (tmp_path / "samples.jsonl").write_text('{"x": 1}\n')
    assert Run.load(tmp_path) == Run(folder=tmp_path, **stored)
    assert Run.load(tmp_path / "samples.jsonl").samples().to_dict("list") == {"x": [1]}
    (tmp_path / "run.json").write_text(json.dumps({"format": "qiattn-run", "version": 2}))
    with pytest.raises(InputError, match="qiattn-run 2"):
        Run.load(tmp_path)


def test_a_bench_says_where_a_trace_gives_no_sizes(run_bench, tmp_path):
    (tmp_path / "trace.csv").write_text("time_s,new_tokens\n0,2\n1,0\n2,\n")
    said = run_bench("--trace=trace.csv")
    assert "were left out: 1." in said
    assert "20 prompt tokens were used for 2 of" in said
    assert "3 new tokens were used for 1 of" in said


def test_a_bench_stands_as_a_projections_host(run_bench, tiny_language_model):
    measured = run_bench("--json", "--new-tokens=9")["variants"]["softmax"]
    arguments = [tiny_language_model, "--host=run", "--context=24", "--requests=30", "--json"]
    projected = invoke("project", *arguments, "-o", "projected")
    gaps = Run.load(Path("run")).samples().query("variant == 'softmax'")["between_tokens_s"].sum()
    token_s = projected["variants"]["softmax"]["parts_s"]["model"]
    assert token_s == pytest.approx(sum(gaps) / len(gaps)) != measured["parts_s"]["model"]
    assert "fitted to run" in projected["assumed"]["Host"]


def test_runs_that_begin_together_get_folders_of_their_own():
    assert len({unused_folder(None, "bench") for _ in range(20)}) == 20


@pytest.mark.parametrize("is_the_users", [False, True])
def test_a_failed_run_removes_only_a_folder_that_it_made(tmp_path, is_the_users):
    if is_the_users:
        (tmp_path / "run").mkdir()
    assert Run.create(tmp_path / "run", "bench", "measured", {}).discard_if_empty()
    assert (tmp_path / "run").exists() == is_the_users
