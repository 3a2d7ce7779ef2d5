"""Runs the board's side in .board, an environment like a PYNQ image's. `make test` creates it."""

import json

import pytest

from running import BOARD_PYTHON, invoke, output_of, serving

ON_THE_BOARD = [BOARD_PYTHON, "-m", "qiattn_sim.board"]


@pytest.fixture
def address():
    with serving(*ON_THE_BOARD, "qiattn", "serve") as address:
        yield address


def test_the_driver():
    output_of(BOARD_PYTHON, "-m", "pytest", "-q", "tests/board/driver_cases.py")


def test_the_contract():
    tests = "tests/backends/test_contract.py"
    output_of(*ON_THE_BOARD, "pytest", "-q", tests, QIATTN_TEST_BACKENDS="pynq")


def test_the_doctor():
    report = json.loads(output_of(*ON_THE_BOARD, "qiattn", "doctor", "pynq", "--json"))
    assert report["self_test"]["differing"] == 0
    assert report["simulated"]
    assert (report["packages"]["pynq"], report["packages"]["torch"]) == ("3.1.2", None)


def test_a_model_gives_the_same_tokens_through_the_board(tiny_language_model, address):
    def generate(backend):
        arguments = [tiny_language_model, "A prompt of some length", "--order=fixed", "--json"]
        return invoke("generate", *arguments, f"--backend={backend}")

    remote, local = generate(address), generate("model")
    assert remote["continuation"] == local["continuation"]
    assert remote["counters"]["rows"] == local["counters"]["rows"] > 100
    assert remote["counters"]["cycles"] > 0
