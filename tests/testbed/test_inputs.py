"""Traces and workloads, as people really save them."""

import pytest

from qiattn import InputError
from qiattn.testbed.trace import Request, read_trace
from qiattn.testbed.workloads import PRESETS, Workload, load_workload

CLEAN = "time_s,prompt_tokens,new_tokens\n0,1024,8\n0.5,20,\n2.25,30,4\n"
WORKLOAD = 'name = "chat"\nlimit_ms = 80\nallowed_percent = 2.5\nmeasure = "first_token"\n'


@pytest.fixture
def saved(tmp_path):
    def save(content, encoding="utf-8"):
        path = tmp_path / "saved"
        path.write_bytes(content.encode(encoding))
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1024", "1.024"),
        'Monday\'s requests,,\n,,\n"Time (s)", Prompt Tokens ,NEW_TOKENS\n'
        '0,"1,024",8.0\n,,\n0.5,20,\n2.25,30,4\n\n',
        'user,time_ms,new_tokens,prompt_tokens\n"a, b",3250,4,30\nb,1000,8,1024\nc,1500,,20',
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2026-03-01 10:00:59,1024,8\n"
        "2026-03-01 10:00:59.5000000,20\n2026-03-01 10:01:01.25,30,4\n",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(saved, content):
    assert read_trace(saved(content)) == [
        Request(0, 1024, 8),
        Request(0.5, 20),
        Request(2.25, 30, 4),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column headed"),
        ("0.1\n0.2\n", "no column headed"),
        ("time_s\n", "no requests"),
        ("time_s,time_ms\n1,1\n", "two columns for time"),
        ("time_s\n1\nsoon\n", "line 3: 'soon' is not a time"),
        ("time_s\nnan\n", "not a time"),
        ("time_s\n0,5\n", "more cells than headings"),
        ('time_ms\n"1,500"\n', "decimals or thousands"),
        ("time_s,new_tokens\n1,0\n", "'0' is not a count"),
        ("time_s,new_tokens\n1,2.5\n", "'2.5' is not a count"),
    ],
)
def test_a_bad_trace_is_named(saved, content, message):
    with pytest.raises(InputError, match=message):
        read_trace(saved(content))


@pytest.mark.parametrize("read", [read_trace, lambda path: load_workload(str(path))])
def test_another_encoding_is_named(saved, read):
    with pytest.raises(InputError, match="save it as UTF-8"):
        read(saved(CLEAN, "utf-16"))


@pytest.mark.parametrize(
    "content",
    [
        WORKLOAD,
        "\ufeff" + WORKLOAD.replace("\n", "\r\n\r\n"),
        "[Workload]\n"
        + WORKLOAD.replace("limit_ms", "Limit-MS").replace("first_token", "First token"),
    ],
)
def test_a_workload_reads_the_same_however_it_was_saved(saved, content):
    expected = Workload(name="chat", limit_ms=80, allowed_percent=2.5, measure="first_token")
    assert load_workload(str(saved(content))) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("limit_ms = 80", "", "limit_ms is missing"),
        ("limit_ms", "limit", "limit is not one of the keys"),
        ("80", '"80"', "limit_ms must be a number"),
        ("2.5", "2,5", "line 3"),
        ("first_token", "mean", "measure must be"),
        ("name", "LIMIT_MS = 1\nname", "given twice"),
    ],
)
def test_a_bad_workload_is_named(saved, old, new, message):
    with pytest.raises(InputError, match=message):
        load_workload(str(saved(WORKLOAD.replace(old, new))))


def test_presets_are_found_by_name():
    assert load_workload("Code") is PRESETS["code"]
    with pytest.raises(InputError, match="dialogue, code"):
        load_workload("chat")


@pytest.mark.parametrize(
    ("measure", "seconds"), [("per_token", 2), ("first_token", 3), ("request", 6)]
)
def test_each_measure_counts_the_wait(measure, seconds):
    workload = Workload(name="w", limit_ms=1, allowed_percent=1, measure=measure)
    assert workload.latency(1, 2, [1.5, 1.5]) == seconds
