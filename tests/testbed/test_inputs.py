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
        # BurstGPT's layout, and Mooncake's.
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,X,1024,8,1032,API log\n5.25,X,70,0,70,API log\n5.5,X,20,,,\n7.25,X,30,4,34,API log\n",
        '{"timestamp": 0, "input_length": 1024, "output_length": 8, "hash_ids": [1, 2]}\r\n\r\n'
        '{"timestamp": 500, "input_length": 20}\r\n'
        '{"output_length": 4, "timestamp": 2250, "input_length": 30}',
        "timestamp,prompt_tokens,completion_tokens\n"
        "1700000000000,1024,8\n1700000000500,20,\n1700000002250,30,4\n",
        "date,Time (\N{MICRO SIGN}s),input_tokens,output_tokens\n"
        "x,0,1024,8\nx,500000,20,\nx,2250000,30,4\n",
        "time_ms;num_prefill_tokens;num_decode_tokens\n1.000,0;1024;8\n1.500;20;\n3 250;30;4\n",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(saved, content):
    assert read_trace(saved(content)).requests == [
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
        ('time_s\n0.5\n"1 2,345.5"\n', "not a time"),
        ("time_s\n0,5\n", "more cells than headings"),
        ('time_ms\n"1,500"\n', "decimals or thousands"),
        ("time_s,new_tokens\n1,0\n", "no requests, but for 1 that failed"),
        ("time_ms;prompt_tokens\n500;20\n1.200;30\n", "line 3: .* decimals or thousands"),
        ("time_ms\n500\n1.200\n", "decimals or thousands"),
        ("time_ms;x\n0,5;1\n1.25;1\n", "decimal point, and others a decimal comma"),
        ("Timestamp\n46082.41736\n46082.41737\n", "or a spreadsheet's date"),
        ("time_s\n1700000000000\n", "looks like milliseconds since 1970"),
        ("time_s,input_tokens,input_length\n0,1,1\n", "two columns for prompt_tokens"),
        ('{"timestamp": 0}\n[1]\n', "line 2: it is not one JSON object"),
        ('{"when": 0}\n', "no column headed"),
        ("time_s,new_tokens\n1,2.5\n", "'2.5' is not a count"),
    ],
)
def test_a_bad_trace_is_named(saved, content, message):
    with pytest.raises(InputError, match=message):
        read_trace(saved(content))


@pytest.mark.parametrize(
    ("content", "gap_s", "assumed"),
    [
        ("timestamp\n1700000000000\n1700000000010\n", 0.01, "milliseconds"),
        ("timestamp\n1700000000000000000\n1700000000000000007\n", 7e-9, "nanoseconds"),
        ("timestamp\n45000\n45003\n", 3, "seconds"),
        ("time (\N{MICRO SIGN}s)\n0\n1000\n", 0.001, None),
        ("Arrival [min]\n0\n2\n", 120, None),
        ("time_days\n46082.5\n46082.75\n", 21_600, None),
        ("time_s\n1.200\n2.500\n", 1.3, None),
    ],
)
def test_the_unit_of_time_is_read_or_else_named(saved, content, gap_s, assumed):
    trace = read_trace(saved(content))
    assert (trace.requests[1].arrival_s, trace.assumed_unit) == (pytest.approx(gap_s), assumed)


def test_failed_requests_and_missing_sizes_are_counted(saved):
    details = read_trace(saved(CLEAN + "3,5,0\n4,0,0\n")).details()
    assert (details["left_out"], details["without"]) == (2, {"prompt_tokens": 0, "new_tokens": 1})


def test_the_start_of_a_trace_is_taken_however_long_the_rest(saved, monkeypatch):
    monkeypatch.setattr("qiattn.testbed.trace.MAX_REQUESTS", 20)
    path = saved("time_s\n" + "".join(f"{each}\n" for each in range(21)))
    assert [request.arrival_s for request in read_trace(path, 3).requests] == [0, 1, 2]
    with pytest.raises(InputError, match=r"over 20 requests.*--requests"):
        read_trace(path)
    unordered = read_trace(saved("time_s\n9\n5\n7\n6\n"), 2)
    assert [request.arrival_s for request in unordered.requests] == [0, 1]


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
    workload = Workload(name="w", limit_ms=1, allowed_percent=1, measure=measure, new_tokens=3)
    assert workload.latency(1, 2, 5) == seconds
