"""``qiattn report``: its advice, its page, and runs that are not whole."""

import base64
import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import attrs
import numpy as np
import pytest

from qiattn import Config
from qiattn.runs.store import Run
from qiattn.testbed.report import figures, loading
from qiattn.testbed.report.advice import advise
from qiattn.testbed.report.loading import MAX_RUNS
from qiattn.testbed.report.monitoring import payoffs
from qiattn.testbed.report.quality import Quality
from qiattn.testbed.samples import Sampler, Served
from qiattn.testbed.workloads import Workload
from running import invoke

SLOW_HOST = ["--host-ms=80", "--host-logits-per-s=1e7", "--workload=long-form-qa"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bench(tmp_path):
    """Stores a bench in which softmax takes 20 ms, and QI-Attn the given milliseconds."""

    def store(ms, *, name="run", model="m", backend="torch", basis="measured", **more):
        options = {"count": 200, "gap_s": 0.1, "noise": 0.01, "parts": {}, "workload": "w"} | more
        workload = Workload(name=options["workload"], limit_ms=50, allowed_percent=2, new_tokens=1)
        settings = {"model": model, "backend": backend, "config": attrs.asdict(Config())}
        settings["workload"] = attrs.asdict(workload)
        settings |= {"search": {"level": more["level"]}} if "level" in more else {}
        run = Run(folder=tmp_path / name, kind="bench", basis=basis, settings=settings, machine={})
        run.finish()
        rng, samplers = np.random.default_rng(1), (Sampler("softmax"), Sampler("qiattn"))
        for i in range(options["count"]):
            plain_s, ours_s = np.array([20, ms]) / 1e3 * rng.lognormal(0, options["noise"], 2)
            both = Served(plain_s, []), Served(ours_s, [], **options["parts"])
            arrival_s = i * options["gap_s"]
            run.add(
                s.sample(arrival_s, workload, own) for s, own in zip(samplers, both, strict=True)
            )
        return run.folder

    return store


@pytest.fixture
def project(tmp_path):
    def store(name, *options):
        invoke("project", "tinyllama", "--requests=300", "--context=1024", "-o", name, *options)
        return tmp_path / name

    return store


@pytest.fixture
def quality(tmp_path):
    """Stores what eval would, as Windows PowerShell's Out-File does."""

    def store(change, *, model="m", margin=0.002, level=None, **setting):
        path = tmp_path / f"quality{len(list(tmp_path.glob('quality*')))}.json"
        stored = {"model": model, "context": 128, "config": attrs.asdict(Config(**setting))}
        stored |= {} if level is None else {"search": {"level": level}}
        stored |= {"change": change, "interval": [change - margin, change + margin]}
        path.write_text(json.dumps(stored | {"passed": change <= 0.02}) + "\r\n", "utf-8-sig")
        return path

    return store


def load(folder):
    """A bench, or a projection's offload to the core."""
    return loading.load(folder)[0]


def advice_on(*folders, known=()):
    (advice,) = advise([load(each) for each in folders], [Quality.load(each) for each in known])
    return advice


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def plots(self):
        """The words in each."""
        drawn = [each.partition(",")[2] for each in self.addresses if "image/svg" in each]
        return [" ".join(ElementTree.fromstring(base64.b64decode(e)).itertext()) for e in drawn]


@pytest.mark.parametrize(
    ("ms", "options", "change", "verdict"),
    [
        (15, {}, None, "host"),
        (15, {"backend": "tcp"}, None, "offload"),
        (25, {}, None, "softmax"),
        (19.9, {}, None, "softmax"),  # sure, but too small
        (19, {"noise": 0.3, "count": 20}, None, "softmax"),  # large, but not sure
        (15, {}, 0.05, "softmax"),  # faster, but past the perplexity limit
        (25, {}, -0.01, "host"),  # slower, but better and within the objective
        (25, {}, -0.001, "softmax"),  # a gain in quality that is not sure
        (60, {}, -0.01, "softmax"),  # past the objective
        (25, {"count": 30}, -0.01, "softmax"),  # no violation, but too few to show under 2%
        (20.5, {"gap_s": 0.02045}, -0.01, "softmax"),  # overloaded, though none is late yet
        (15, {"count": 5}, None, "none"),
        (15, {"backend": "rtl", "basis": "simulator"}, -0.01, "none"),
    ],
)
def test_each_verdict_follows_from_the_data(bench, quality, ms, options, change, verdict):
    known = [] if change is None else [quality(change)]
    advice = advice_on(bench(ms, **options), known=known)
    assert advice.finding.verdict == verdict
    assert advice.reasons["Quality"].startswith("Unknown") == (change is None)
    assert ("once quality" in advice.headline) == (not known and verdict in ("host", "offload"))


@pytest.mark.parametrize("part", ["model", "packing", "link", "queue", "core"])
def test_the_largest_part_is_the_bottleneck_even_behind_a_backlog(bench, part):
    parts = {f"{name}_s": 0.002 for name in ("packing", "link", "queue", "core")}
    parts |= {} if part == "model" else {f"{part}_s": 0.02}
    advice = advice_on(bench(30, backend="tcp", parts=parts, gap_s=0.01, count=40))
    assert advice.as_json()["bottleneck"] == part
    assert part in advice.reasons["Bottleneck"]
    assert "QI-Attn is overloaded" in advice.reasons["Objective"]


def test_the_best_of_several_runs_decides(bench):
    slow, board = bench(25, name="slow"), bench(10, name="board", backend="pynq")
    assert advice_on(slow, board).finding.verdict == "offload"
    assert advice_on(board, bench(15)).finding.verdict == "host"
    simulated = bench(1, name="simulated", backend="rtl", basis="simulator")
    assert advice_on(simulated, slow).finding.verdict == "softmax"


def test_quality_counts_only_for_its_own_model_and_setting(bench, project, quality):
    run, others = bench(25), [quality(-0.01, model="other"), quality(-0.01, iterations=1)]
    assert advice_on(run, known=others).finding.quality is None
    assert advice_on(run, known=[quality(-0.01), quality(0.05)]).finding.verdict == "softmax"

    fast, model = project("fast", "--link=board", *SLOW_HOST), "TinyLlama/TinyLlama-1.1B-Chat-v1.0"
    bad, good = quality(3, model=model, order="fixed"), quality(0.001, model=model)
    assert advice_on(fast, known=[bad]).finding.verdict == "softmax"
    advice = advice_on(fast, known=[bad, good])
    assert (advice.finding.verdict, advice.finding.quality.path) == ("offload", good)


def test_the_search_is_advised_by_name_and_on_its_own_quality(bench, project, quality):
    plain, searching = bench(18, name="plain"), bench(10, level=2.0)
    others = [quality(0.05), quality(0.05, level=8.0)]
    advice = advice_on(plain, searching, known=others)
    assert advice.headline == "Search on the host, once quality is checked"
    assert "searching at level 2" in advice.finding.timed.title
    assert "eval --level 2 --json" in advice.reasons["Quality"]
    own = [quality(0.05, level=2.0)]
    assert advice_on(plain, searching, known=own).finding.verdict == "host"
    of_search = [quality(0, model="tinyllama", level=2.0)]
    assert advice_on(project("board"), known=of_search).finding.quality is None


def test_each_host_gets_its_own_verdict(project):
    project("runs/quick", "--host-ms=60", "--workload=code", "--context=400")
    slow = ["--link=board", "--host-ms=1500", "--host-logits-per-s=12e6", "--context=400"]
    project("runs/slow", *slow, "--workload=code")
    found = {each["host"]: each for each in invoke("report", "runs", "--json")["advice"]}
    assert found["your own (60 ms a token)"]["verdict"] == "softmax"
    missing = found["your own (1500 ms a token, 12 M logits/s)"]
    assert missing["verdict"] in ("offload", "engine")
    assert missing["headline"].endswith("though it misses the objective")


def test_the_engine_is_advised_where_it_alone_meets_the_objective(project):
    slow = ["--host-ms=700", "--host-logits-per-s=9e6", "--context=8192", "--rate=0.01"]
    project("run", *slow, "--workload=summarisation")
    (advice,) = invoke("report", "run", "--json")["advice"]
    assert advice["verdict"] == "engine"


def test_runs_are_told_apart_by_what_differs(project):
    for name, option in (("a", "--rate=1"), ("b", "--rate=2"), ("c", "--rate=2")):
        project(f"runs/{name}", option)
    titles = [each["title"] for each in invoke("report", "runs/a", "runs/b", "--json")["runs"]]
    assert [title.rpartition(" (")[2] for title in titles] == ["per_s 1.0)", "per_s 2.0)"]
    titles = [each["title"] for each in invoke("report", "runs", "--json")["runs"]]
    assert titles[2].endswith("(per_s 2.0, in runs/c)")


def test_a_projection_of_the_first_release_is_still_reported(project, tmp_path):
    run = Run.load(project("run"))
    del run.settings["ways"], run.settings["assumed"], run.settings["deployment"]["host"]
    run.settings["deployment"] |= {"host_ms": None, "host_logits_per_s": 190e9}
    run.save()
    (advice,) = invoke("report", "run", "--json")["advice"]
    assert (advice["verdict"], advice["host"]) == ("softmax", "RTX 3080, 190000 M logits/s")


def test_control_characters_never_reach_the_terminal_and_the_page_keeps_its_mode(bench, tmp_path):
    (tmp_path / "report.html").touch(0o640)
    said = invoke("report", bench(25, model="a\x1b]0;b\x07\x9b"))
    assert "a\\x1b]0;b\\x07\\x9b" in said
    assert "\\x1b" in invoke("report", "absent\x1b[2J", code=1)
    assert (tmp_path / "report.html").stat().st_mode & 0o777 == 0o640


def test_the_verdict_turns_at_the_stated_link_speed(project):
    even = advice_on(project("first", *SLOW_HOST)).as_json()["break_even_mb_s"]
    for factor, verdict in ((0.9, "softmax"), (1.1, "offload")):
        advice = advice_on(project(verdict, *SLOW_HOST, f"--link-mb-s={factor * even}"))
        assert (advice.finding.verdict, advice.finding.timed.bottleneck) == (verdict, "link")
        assert f"{even:.1f} MB/s" in advice.reasons["Break-even"]


def test_where_no_link_will_do_a_slower_host_would(project):
    advice = advice_on(project("first", "--host-ms=100"))
    assert advice.finding.verdict == "softmax"
    assert "No link is fast enough" in advice.reasons["Break-even"]
    slower = 0.9 * advice.as_json()["break_even_host_logits_per_s"]
    run = project("second", "--host-ms=100", f"--host-logits-per-s={slower}")
    assert advice_on(run).finding.verdict == "offload"


def test_monitoring_pays_where_its_cost_equals_the_penalties_avoided(project):
    def pair(load_share):
        shared = ["--host=rtx-3080", "--link=board", "--rate=10", f"--shared-load={load_share}"]
        policies = ("fifo", "priority")
        return [load(project(f"{p}{load_share}", *shared, f"--policy={p}")) for p in policies]

    busy, idle = pair(0.8), pair(0)
    (payoff,) = payoffs(busy, 3)
    late = [(each.samples["qiattn"]["latency_s"] > 0.05).sum() for each in busy]
    hours = busy[1].samples["qiattn"]["arrival_s"].max() / 3600
    cost = 3 * hours * busy[1].run.details["processor_share"]
    assert payoff.penalty_dollars * (late[0] - late[1]) == pytest.approx(cost, rel=0.02)
    assert "the paper: $10" in payoff.headline
    assert [each.penalty_dollars for each in payoffs(idle, 3)] == [None]
    assert payoffs([busy[0], idle[1]], 3) == []


def test_the_page_stands_alone_and_keeps_users_text_as_text(bench, project, tmp_path):
    model, workload = r"<script>alert(1)</script> $\nope{$", '"><iframe src=//x> {{ 7 * 7 }} é'
    bench(25, name="runs/bench", model=model, workload=workload)
    project("runs/shared", "--host=rtx-3080", "--link=board", "--shared-load=1.1", "--policy=fifo")
    invoke("sweep", "overshoot", "-o", "runs/sweep")
    output = invoke("report", "runs", "runs/bench/run.json")
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "iframe", "link"}
    assert all(each.startswith(("#", "data:image/")) for each in page.addresses)
    assert any(each.startswith("data:image/png") for each in page.addresses)
    for words in (model, workload, "Use softmax", "Overshoot", "--policy"):
        assert words in page.text
        assert words in output
    assert "early warning" in page.text
    assert "against r computed" in page.text
    bases = [[b for b in ("measured", "projected") if b in plot] for plot in page.plots()]
    assert bases == 2 * [["measured"]] + (3 + 2 + 3) * [["projected"]]
    assert page.text.index("Use softmax") < page.text.index("Each pair is")
    assert output.index("Use softmax") < output.index("tokens a second")


def test_a_simulator_s_time_is_labelled_and_never_used(bench, tmp_path):
    run = bench(900, backend="rtl", basis="simulator", parts={"core_s": 0.8}, count=30)
    (advice,) = invoke("report", run, "--json")["advice"]
    assert (advice["verdict"], advice["bottleneck"]) == ("none", None)
    assert list(advice["reasons"]) == ["Quality"]
    plots = Page(tmp_path / "report.html").plots()
    assert ["simulator's wall time" in each for each in plots] == [True, True]


def test_the_rolling_rate_shows_a_bad_spell_that_the_mean_hides(bench):
    timed = load(bench(20))
    timed.samples["qiattn"].iloc[100:103, 1] = 1.0
    rates = figures.rolling_rate(timed, "qiattn")
    assert (rates.max(), rates[0], rates[-1]) == (3 / 50, 0, 0)


def test_runs_that_are_not_whole_are_named_and_spoil_no_other(bench, project, tmp_path):
    whole = bench(25, name="runs/cut", count=30)
    rows, description = ((whole / name).read_text() for name in ("samples.jsonl", "run.json"))
    damage = {
        "empty": ("samples.jsonl", "", "too few"),
        "garbled": ("samples.jsonl", "{]\n" + rows, "damaged"),
        "columns": ("samples.jsonl", rows.replace("latency_s", "x"), "latency_s"),
        "holed": ("samples.jsonl", rows.replace('"link_s": 0.0', '"link_s": null', 1), "lacks"),
        "newer": ("run.json", description.replace('"version": 1', '"version": 9'), "qiattn-run 9"),
        "bare": ("run.json", description.replace("workload", "x"), "lacks 'workload'"),
    }
    for name, (file, text, _) in damage.items():
        (shutil.copytree(whole, whole.with_name(name)) / file).write_text(text)
    (whole / "samples.jsonl").write_text(rows[:-20])
    for folder in (whole, project("runs/projection")):
        attrs.evolve(Run.load(folder), complete=False, details={}).save()

    found = invoke("report", "runs", "--json")
    assert [(run["requests"], run["complete"]) for run in found["runs"]] == [
        (29, False),
        (300, False),
    ]
    text = Page(tmp_path / "report.html").text
    assert "the 29 requests that finished" in text
    for name, (_, _, cause) in damage.items():
        assert cause in found["left_out"][f"runs/{name}"]
        assert f"runs/{name} is left out" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "does not exist"),
        (["nothing"], "holds no run"),
        (["many"], f"the limit is {MAX_RUNS}"),
        (["many/0"], "no run can be used"),
        (["run", "--quality=run/run.json"], "not a result of qiattn eval"),
        (["run", "--dollars-per-hour=nan"], "above 0"),
        (["run", "-o", "run/run.json"], "must end in .html"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_the_last_page(bench, tmp_path, arguments, cause):
    bench(25, count=2)
    (tmp_path / "nothing").mkdir()
    for number in range(MAX_RUNS + 1):
        (tmp_path / f"many/{number}").mkdir(parents=True)
        (tmp_path / f"many/{number}/run.json").touch()
    (tmp_path / "report.html").write_text("the last")
    (line,) = invoke("report", *arguments, code=1).splitlines()
    assert cause in line
    assert (tmp_path / "report.html").read_text() == "the last"
