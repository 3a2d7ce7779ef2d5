"""Where timing waits for a GPU, which is a mock here."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from qiattn import Config
from qiattn.testbed import bench, decoding, stopwatch
from qiattn.testbed.workloads import Workload
from qiattn.torch.devices import wait_for
from qiattn.torch.huggingface import language_model

GPU = torch.device("cuda", 1)


@pytest.fixture
def log(monkeypatch):
    """What the GPU is asked to do, in order. Each of those takes it a millisecond."""
    entries = []

    class Event:
        def __init__(self, *, enable_timing):
            assert enable_timing

        def record(self, stream):
            assert stream.device == GPU
            self.ms = len(entries)
            entries.append("event")

        def elapsed_time(self, end):
            assert "wait" in entries[end.ms :], "the GPU may not have reached the event"
            return end.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Mock(side_effect=Event))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: entries.append("wait"))
    monkeypatch.setattr(bench, "stopwatch_for", lambda _: stopwatch.stopwatch_for(GPU))
    for module in (bench, decoding, language_model):
        monkeypatch.setattr(module, "wait_for", lambda _: wait_for(GPU))
    return entries


def test_bench_waits_for_each_token_and_for_no_layer(log, tiny_language_model, monkeypatch):
    monkeypatch.setattr(bench, "perf_counter", lambda: log.append("clock") or len(log))
    timed = bench.Bench(language_model.LanguageModel(tiny_language_model), Config())
    workload = Workload(name="w", limit_ms=1, allowed_percent=1, prompt_tokens=8, new_tokens=3)
    served = [timed.serve("qiattn", workload) for _ in range(2)]
    token = ["clock", "event", "event", "wait", "clock"]
    assert log == ["wait", *token * 3, "wait"] * 2
    assert [each.core_s for each in served] == [0.003, 0.003]
    assert torch.cuda.Event.call_count == 6


def test_a_token_is_reported_only_once_the_gpu_has_it(log, tiny_language_model):
    language_model.LanguageModel(tiny_language_model).generate("a", 2, lambda: log.append("token"))
    assert log == ["wait", "token"] * 2
