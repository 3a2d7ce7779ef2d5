"""``qiattn project``."""

import json
from pathlib import Path

import numpy as np
import pytest

from qiattn.engine.latency import head_cycles
from qiattn.latency import tile_cycles
from qiattn.rtos.ring import GEOMETRY
from qiattn.runs.store import Run
from qiattn.testbed.links import Link
from running import invoke

NO_LINK = "--host=rtx-3080", "--link=board"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def project(*options, name="run", model="tinyllama", code=0):
    """Of one decode step at 1K, unless the options say otherwise."""
    usual = "--requests=300", "--context=1024", "--json", "-o", name
    return invoke("project", model, *usual, *options, code=code)


def ways(found):
    """Each way's figures, softmax's included."""
    return found["variants"] | {
        way: each["variants"]["qiattn"] for way, each in found["ways"].items()
    }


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
        project(*NO_LINK, "--shared-load=0.6", "--rate=1", f"--policy={name}", name=name)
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
        (["--host-logits-per-s=1e6", "--host-ms=5"], "tinyllama", "larger --host-ms"),
        (["--link=board"], "llama-2-7b", "does not fit in the 0.4 GB of the host, the Zynq's"),
        (["--weight-bits=16"], "llama-2-7b", "its weights take 13.4 GB in 16 bits"),
        (["--host=cray"], "tinyllama", "none of rtx-3080, small-arm, zynq"),
        ([], "./nowhere", "is not tinyllama"),
    ],
)
def test_a_bad_projection_is_named(options, model, message):
    assert message in project(*options, model=model, code=1)


def test_the_engine_follows_its_formula_and_its_link_does_not_grow_with_the_context():
    short, long = (ways(project(f"--context={n}", name=f"{n}")) for n in (8192, 16_384))
    formula_s = 22 * 4 * head_cycles(8192, 819, width=64, steps=[4] * 8) * 7e-9
    assert formula_s < short["engine"]["parts_s"]["core"] < 1.05 * formula_s
    assert short["engine"]["parts_s"]["link"] == pytest.approx(long["engine"]["parts_s"]["link"])
    assert long["engine"]["parts_s"]["link"] < 22 * 300e-6 + 0.26e6 / 62e6
    speeds = [
        long[way]["tokens_per_s"]["value"] for way in ("qiattn", "engine", "softmax", "search")
    ]
    assert speeds == sorted(speeds)


def test_it_says_what_it_assumed_and_what_it_left_out():
    said = invoke("project", "llama-2-7b", "--context=4096", "--requests=30")
    for words in ("The host is RTX 3080", "weights of 8 bits", "The link is ethernet, 62 MB/s"):
        assert words in said
    assert "Left out: the engine, because the cache needs 1,278 MB" in said


def test_a_request_has_the_workloads_sizes():
    Path("long.toml").write_text(
        'limit_ms = 300\nallowed_percent = 1\nmeasure = "request"\n'
        "prompt_tokens = 8000\nnew_tokens = 256\n"
    )
    found = invoke("project", "tinyllama", "--workload=long.toml", "--requests=30", "--json")
    plain = found["variants"]["softmax"]
    prefill_s = (2 * 1.1e9 * 8000 + 2 * 22 * 2048 * 8000**2) / 59.5e12 + 22 * 32 * 32e6 / 190e9
    token_s = (2.2e9 + 4 * 22 * 256 * 8128) / 760e9 + 22 * 32 * 8128 / 190e9
    assert plain["parts_s"]["model"] == pytest.approx(prefill_s + 255 * token_s, rel=1e-3)
    assert [each["violations"]["value"] for each in ways(found).values()] == [1] * 4


def test_a_traces_requests_have_their_own_sizes():
    Path("trace.csv").write_text("time_s,prompt_tokens,new_tokens\n0,100,1\n900,100,11\n1800,,21\n")
    found = invoke("project", "tinyllama", "--trace=trace.csv", "--json", "-o", "run")
    plain = Run.load(Path("run")).samples().query("variant == 'softmax'")
    assert plain["prompt_tokens"].tolist() == [100, 100, 128]
    decoding_s = plain["service_s"] - plain["first_token_s"]
    assert decoding_s.tolist() == pytest.approx(np.array([0, 10, 20]) * 2.2e9 / 760e9, rel=0.01)
    assert found["trace"]["without"]["prompt_tokens"] == 1
    assert "leave out --context" in project("--trace=trace.csv", name="other", code=1)


def test_a_measured_link_has_the_mean_and_the_spread_of_paced_calls(tmp_path):
    timings = [
        {"rows": 32, "length": length, "median_s": 1e-4, "paced_s": [scale, scale, 4 * scale]}
        for length, scale in ((1024, 1e-3), (2048, 2e-3))
    ]
    assert Link.measured("", timings, 32 * 1024).variation == pytest.approx((0.5, 0.5, 2))
    (tmp_path / "doctor.json").write_text(json.dumps({"simulated": False, "timings": timings}))
    project("--link=doctor.json")
    core = Run.load(Path("run")).samples().query("variant == 'qiattn'")
    assert (core["link_s"] + core["core_s"]).mean() == pytest.approx(22 * 2e-3)
    assert core["link_s"].max() == pytest.approx(4 * core["link_s"].min())
