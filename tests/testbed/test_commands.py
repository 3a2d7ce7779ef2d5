"""``qiattn bench`` and ``qiattn project``, and the runs that they store."""

import json
import threading

import pandas as pd
import pytest
import torch

from qiattn import InputError, open_backend
from qiattn.latency import tile_cycles
from qiattn.rtos.ring import GEOMETRY
from qiattn.runs.store import Run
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


def project(*options, name="run", model="tinyllama", code=0):
    return invoke("project", model, "--requests=300", "--json", "-o", name, *options, code=code)


def test_a_projection_follows_from_the_stated_figures():
    found = project()
    parts = found["variants"]["qiattn"]["parts_s"]
    assert found["basis"] == "projected"
    assert parts["link"] == pytest.approx(720_896 * 4 / 62e6 + 22 * 300e-6)
    # The memory, at 1,575 MB/s and 16 bytes a cycle, is slower than the core.
    formula_s = 22 * tile_cycles([1024] * 32, 4, GEOMETRY) * 16 / 1575e6
    assert formula_s < parts["core"] < 1.15 * formula_s
    assert found["break_even_mb_s"] is None


def test_offload_breaks_even_at_the_link_speed_that_is_given():
    slow_host = ["--host-ms=500", "--host-logits-per-s=12e6"]
    speed = project(*slow_host)["break_even_mb_s"]
    for factor, sign in ((0.9, -1), (1, 0), (1.1, 1)):
        found = project(*slow_host, f"--link-mb-s={speed * factor}", name=f"{factor}")
        assert found["speed_change"]["value"] == pytest.approx(0.01 * sign, abs=0.003)


def test_the_scheduler_decides_what_other_users_cost():
    fifo, priority = (
        project("--link=board", "--shared-load=0.6", "--rate=1", f"--policy={name}", name=name)
        for name in ("fifo", "priority")
    )
    p95 = [each["variants"]["qiattn"]["latency_s"]["95"]["value"] for each in (fifo, priority)]
    assert p95[0] > 5 * p95[1]
    assert priority["monitor"]["decode"]["done"] == 300


def test_a_shape_comes_from_a_config_and_a_link_from_the_doctor(tiny_language_model, tmp_path):
    timings = [{"rows": 1, "length": 16, "median_s": 0.001}]
    timings += [{"rows": 1, "length": 1_000_016, "median_s": 0.101}]
    timings += [{"rows": 1000, "length": 9000, "median_s": 0.2}]  # too far off to matter
    report = tmp_path / "doctor.json"
    report.write_text(json.dumps({"simulated": False, "timings": timings}))
    found = project("--link", report, "--host-ms=1", model=tiny_language_model)
    parts = found["variants"]["qiattn"]["parts_s"]
    assert parts["link"] + parts["core"] == pytest.approx(0.001 + (2 * 1024 - 16) * 1e-7)
    report.write_text(json.dumps({"simulated": True, "timings": timings}))
    assert "times a simulator" in project("--link", report, name="other", code=1)


@pytest.mark.parametrize(
    ("options", "model", "message"),
    [
        (["--context=16385"], "tinyllama", "context must be"),
        (["--link=wifi"], "tinyllama", "board or ethernet"),
        (["--host-logits-per-s=1e6"], "tinyllama", "larger --host-ms"),
        ([], "./nowhere", "is not tinyllama"),
    ],
)
def test_a_bad_projection_is_named(options, model, message):
    assert message in project(*options, model=model, code=1)
