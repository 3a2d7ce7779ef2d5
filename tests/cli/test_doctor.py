import json
import socket
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from qiattn.cli import main
from qiattn_sim.backend import RtlBackend
from qiattn_sim.engine import SimulatedEngine


def doctor(*arguments):
    return CliRunner().invoke(main, ["doctor", *arguments])


@pytest.mark.parametrize(("backend", "differing"), [("model", None), ("torch", None), ("rtl", 0)])
def test_a_sound_backend_passes(backend, differing):
    result = doctor(backend, "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["self_test"]["differing"] == differing
    assert report["self_test"]["amplified"] > 100
    assert report["simulated"] == (backend == "rtl")
    assert report["packages"]["numpy"] == np.__version__
    assert (report["engine"] or {}).get("differing") == differing
    if backend == "rtl":
        longest = report["engine"]["timings"][-1]
        assert longest["fetched"] < 0.2
        assert 8 < longest["bytes_read"] / longest["cycles"] < 11.025
        assert 7.5 < report["timings"][-1]["logits_per_cycle"] < 8


@pytest.mark.parametrize("flipped", [0x0001, 0x7E00], ids=["the lowest bit", "a NaN"])
def test_one_wrong_word_fails(flipped, monkeypatch):
    right = RtlBackend._compute

    def wrong(self, rows, config):
        result = right(self, rows, config)
        result.probs.view(np.uint16)[0, 0] |= flipped
        return result

    monkeypatch.setattr(RtlBackend, "_compute", wrong)
    result = doctor("rtl")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert "Measured on a simulator" in result.stdout


def test_one_wrong_bit_from_the_engine_fails(monkeypatch):
    right = SimulatedEngine.answer

    def wrong(self, request):
        reply = right(self, request)
        reply[0] ^= len(reply) > 8  # a store's reply is only its status
        return reply

    monkeypatch.setattr(SimulatedEngine, "answer", wrong)
    result = doctor("rtl")
    assert result.exit_code == 1
    assert "Self-test of its engine: FAILED" in result.stdout


def test_the_tools_are_listed_even_if_the_backend_does_not_open():
    result = doctor("pynq")
    assert result.exit_code == 1
    assert "verilator" in result.stdout
    assert "pynq" in result.stderr


def test_the_report_names_no_host_or_folder():
    words = doctor().stdout.split()
    assert "passed" in words
    assert socket.gethostname() not in words
    assert not any(str(Path.home()) in word for word in words)
