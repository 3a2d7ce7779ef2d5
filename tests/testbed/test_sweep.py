"""``qiattn sweep``, on real worker processes."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from distributed import LocalCluster

from qiattn.runs.store import Run
from qiattn.testbed.sweep import language, needle, workers
from qiattn.testbed.sweep.folder import held
from qiattn.testbed.sweep.present import sections
from qiattn.texts import STORY
from qiattn.torch.huggingface.language_model import LanguageModel
from running import invoke, run

SMALL = ["overshoot", "--set=context=16", "--set=order=fixed", "--set=iterations=0,1,2,3"]
# Its points take a good part of a second each, so that it can be caught in the middle.
SLOW = ["overshoot", "--set=context=200000", "--set=order=fixed", "--set=iterations=1,60,61,62"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_process(monkeypatch):
    """A thread for a worker, which saves importing torch again."""
    with ThreadPoolExecutor(1) as thread:
        opened = nullcontext([workers.Worker(thread, 1, lambda: True)])
        monkeypatch.setattr(workers, "local_workers", lambda _: opened)
        yield


def sweep(*arguments, code=0):
    return invoke("sweep", "-o", "run", *arguments, code=code)


def stored():
    return Run.load(Path("run"))


def first_sample():
    path, deadline = Path("run/samples.jsonl"), time.monotonic() + 60
    while not (path.exists() and path.read_text().endswith("\n")):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return json.loads(path.read_text().splitlines()[0])


def test_two_processes_find_grovers_curve():
    # Two positions have an even rest, so the textbook's formula is exact.
    Path("mine.toml").write_text(
        'measure = "mass"\norder = "fixed"\ncontext = 2\nweight = 1\npeak = 0.8\n'
        "iterations = [0, 1, 2, 3, 4]"
    )
    points = sweep("mine.toml", "--workers=2", "--json")["points"]
    expected = np.sin(np.arcsin(0.8**0.5) + np.arange(5) * np.pi / 2) ** 2
    assert [each["marked_mass"] for each in points] == pytest.approx(expected)
    assert len({each["worker"] for each in points} - {os.getpid()}) == 2


def test_resuming_mends_a_torn_line_and_repeats_nothing(in_process):
    sweep(*SMALL)
    path = Path("run/samples.jsonl")
    lines = path.read_text().splitlines(keepends=True)
    kept = lines[0].replace('"sharing": 1', '"sharing": 7')
    path.write_text(kept + lines[1][:30])
    assert "only 1 of 4 points" in sections(stored())[0].text
    sweep(*SMALL)
    assert path.read_text() == "".join([kept, *lines[1:]])


def test_another_study_or_process_is_refused(in_process):
    sweep(*SMALL)
    before = Path("run/samples.jsonl").read_bytes()
    assert "differs in its grids" in sweep(*SMALL, "--set=weight=0.5", code=1)
    assert "differs in its backend" in sweep(*SMALL, "--backend=model", code=1)
    with held(Path("run")):
        assert "another sweep is running" in sweep(*SMALL, code=1)
    assert Path("run/samples.jsonl").read_bytes() == before


def test_a_failing_point_is_named_and_the_rest_are_kept(in_process):
    output = sweep(*SMALL, "--backend=model", "--set=context=16,100000", code=1)
    assert "point 4 (iterations 0, context 100000)" in output
    assert (len(stored().samples()), stored().complete) == (4, False)


def test_a_slow_point_times_out(in_process, monkeypatch):
    monkeypatch.setattr("qiattn.testbed.sweep.job.measure_mass", lambda *_: time.sleep(2.2))
    assert "took over 1 s" in sweep(*SMALL, "--timeout=1", code=1)


@pytest.mark.parametrize(("victim", "message"), [("sweep", "Aborted"), ("worker", "worker died")])
def test_ctrl_c_and_a_dead_worker_lose_nothing(victim, message):
    command = [sys.executable, "-m", "qiattn", "sweep", *SLOW, "-o", "run"]
    # A shell starts a background job, which this test may be in, with Ctrl-C ignored.
    command = ["env", "--default-signal=INT", *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        worker = first_sample()["worker"]
        if victim == "sweep":
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(worker, signal.SIGKILL)
        errors = process.communicate(timeout=30)[1]
    assert message in errors
    assert "Traceback" not in errors
    assert not psutil.pid_exists(worker)
    assert 1 <= len(stored().samples()) < 4


def test_dask_workers_share_a_grid_and_one_may_die():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, ThreadPoolExecutor(1) as thread:
        address = cluster.scheduler_address
        for timed, sharing in ((True, [1]), (False, [2, 2])):
            with workers.dask_workers(address, None, timed) as chosen:
                assert [each.sharing for each in chosen] == sharing
        slow = [*SLOW, "--set=iterations=1,2,40,41", "--dask", address]
        killed = thread.submit(lambda: os.kill(first_sample()["worker"], signal.SIGKILL))
        assert "worker died" in sweep(*slow, code=1)
        killed.result()
        assert not stored().complete
        sweep(*slow)
    samples = stored().samples()
    assert sorted(samples["point"]) == [0, 1, 2, 3]
    assert len(set(samples["worker"]) - {os.getpid()}) >= 2


@pytest.mark.parametrize(
    ("study", "changes", "points", "heading"),
    [
        ("ablation", ["context=32", "requests=2", "scored_tokens=64"], 7, "paper p95, ms"),
        ("negative", ["context=16", "requests=2", "new_tokens=1"], 5, "paper speed"),
        ("threshold", ["context=16,32", "weight=0,0.7", "scored_tokens=64"], 20, "best threshold"),
        ("needle", ["context=400", "requests=2"], 4, "QI-Attn accuracy"),
    ],
)
def test_ready_made_studies(study, changes, points, heading, tiny_language_model, in_process):
    language.load_model.cache_clear()
    output = sweep(study, tiny_language_model, *(f"--set={each}" for each in changes))
    run = stored()
    samples = run.samples()
    assert (run.kind, run.settings["study"], len(samples)) == ("sweep", study, points)
    assert language.load_model.cache_info().misses == 1
    assert heading in output
    assert sections(run)[0].text in output.replace("\n", " ")
    assert ("far too little" in output) == (study in ("ablation", "threshold"))
    if study == "threshold":
        changed = samples["perplexity_change"].abs().groupby(samples["weight"]).max()
        assert changed[0] < 1e-4 < changed[0.7]
    path = Path("run/samples.jsonl")
    lines = path.read_text().splitlines(keepends=True)
    for kept in (0, 1):
        path.write_text("".join(lines[:kept]))
        assert f"of {'' if kept else 'its '}{points} points" in sections(run)[0].text


def test_the_needle_scores_each_variants_own_answer(tiny_language_model, in_process, monkeypatch):
    tokenizer = LanguageModel(tiny_language_model).tokenizer

    def read_only_under_softmax(model, ids, _):
        prompt = tokenizer.decode(ids[0])
        code = prompt.partition(prompt.rpartition("Answer: ")[2])[2][:4]
        is_ours = model.config._attn_implementation.startswith("qiattn")
        return iter(torch.tensor(tokenizer(" 000" if is_ours else code).input_ids))

    monkeypatch.setattr(needle, "greedy", read_only_under_softmax)
    sweep("needle", tiny_language_model, "--set=context=600", "--set=requests=3")
    samples = stored().samples()
    assert (set(samples["softmax_accuracy"]), set(samples["qiattn_accuracy"])) == ({1}, {0})
    assert set(samples["accuracy_change"]) == {-1}


def test_every_token_of_an_answer_is_searched_for(tiny_language_model, in_process, calls):
    axes = ["context=900", "difficulty=hard", "retrieval=false", "questions=3", "requests=5"]
    output = sweep("needle", tiny_language_model, "--level=3", *(f"--set={a}" for a in axes))
    assert len([n for n in calls.fed if n > 700]) == 2 * 2  # haystacks, and variants
    # An answer is four bytes long. The warm-up's context is shorter than these.
    assert [level for level, tokens in calls.searched if tokens > 700] == [3] * 5 * 4
    assert "searches at 1 of the points, at level 3" in output
    assert "not searched" not in output


def test_the_level_study_trades_fetching_for_kl(tiny_language_model, in_process):
    assert "give --text" in sweep("level", code=1)
    Path("text").write_text(3 * STORY)
    axes = ["level=0,64", "context=1100", "scored_tokens=16", "scored_tail=8", "requests=2"]
    command = ["level", tiny_language_model, "--text=text", *(f"--set={a}" for a in axes)]
    assert "only on the torch backend" in sweep(*command, "--backend=model", code=1)
    output = sweep(*command, "--search", "--set=new_tokens=2")
    exact, coarse = stored().samples().to_dict("records")
    assert exact["fetched_share"] == 1 > coarse["fetched_share"]
    assert exact["search_kl"] < 1e-7 < coarse["search_kl"]
    assert "first 1,084 tokens of long prompts were prefilled once" in output
    assert "over 16 tokens of text" in output
    assert "repeated" not in output
    assert Path("run/figure-1.png").exists()


def test_points_with_and_without_the_search_share_a_table(tiny_language_model, in_process):
    command = ["threshold", tiny_language_model, *ONE_POINT, "--set=search=false,true"]
    plain, searching = sweep(*command, "--json")["points"]
    assert (plain["kl"], searching["fetched_share"]) == (None, 1)
    output = sweep(*command)
    assert "nan" not in output
    assert "not searched" in output


def test_a_sweep_from_before_the_search_resumes_without_it(tiny_language_model, in_process):
    command = ["threshold", tiny_language_model, *ONE_POINT, "--set=weight=0.1,0.4"]
    sweep(*command)
    old = {k: v for k, v in first_sample().items() if k not in ("search", "level", "scored_tail")}
    Path("run/samples.jsonl").write_text(json.dumps(old) + "\n")
    assert "searches" not in sections(stored())[0].text
    assert "differs in its grids" in sweep(*command, "--search", code=1)
    assert [each["search"] for each in sweep(*command, "--json")["points"]] == [False, False]


def test_a_size_that_cannot_run_is_refused_first(tiny_language_model, in_process):
    assert "exceeds the 2048" in sweep(
        "negative", tiny_language_model, "--set=context=4096", code=1
    )
    assert "too few" in sweep("threshold", tiny_language_model, "--set=context=8,2000", code=1)
    assert not Path("run/run.json").exists()


def test_a_sweep_that_succeeds_prints_no_warning(tiny_language_model, tmp_path):
    axes = ["--set=context=32", "--set=weight=0.1", "--set=threshold=0.3"]
    command = [sys.executable, "-m", "qiattn", "sweep", "threshold", tiny_language_model, *axes]
    done = run(*command, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


ONE_POINT = ["--set=context=32", "--set=weight=0.1", "--set=threshold=0.3"]


def test_the_type_reaches_the_worker_and_may_not_change(tiny_language_model, in_process):
    half, full = (
        invoke("sweep", "threshold", tiny_language_model, *ONE_POINT, *options, "--json")
        for options in (["--dtype=bfloat16", "-o", "run"], [])
    )
    assert (half["dtype"], full["dtype"]) == ("bfloat16", "float32")
    assert half["points"][0]["softmax_perplexity"] != full["points"][0]["softmax_perplexity"]
    assert "on cpu in bfloat16" in sections(stored())[0].text
    assert "differs in its dtype" in sweep("threshold", tiny_language_model, *ONE_POINT, code=1)
    assert "uses no model" in sweep(*SMALL, "--dtype=float16", code=1)


def test_each_point_names_its_gpu(tiny_language_model, in_process, monkeypatch):
    monkeypatch.setattr("qiattn.torch.devices.gpu_name", lambda _: "RTX 3080")
    assert "(RTX 3080) in float32" in sweep("threshold", tiny_language_model, *ONE_POINT)


def test_a_sweep_that_records_no_device_resumes_on_the_cpu(in_process):
    sweep(*SMALL)
    old = stored()
    del old.settings["device"], old.settings["dtype"]
    old.save()
    Path("run/samples.jsonl").write_text(json.dumps(first_sample()) + "\n")
    found = sweep(*SMALL, "--json")
    assert (found["device"], found["dtype"], len(found["points"])) == ("cpu", "float32", 4)


def test_timed_points_do_not_share_a_gpu():
    assert "would share cuda" in sweep("negative", "m", "--device=cuda", "--workers=2", code=1)
    assert not Path("run").exists()
