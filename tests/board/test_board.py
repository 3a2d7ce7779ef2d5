"""Runs the board's side in .board, an environment like a PYNQ image's. `make test` creates it."""

import json

import pytest
import torch

from qiattn import Config, Search, open_backend
from qiattn.service import keys
from qiattn.torch import enable
from running import BOARD_PYTHON, invoke, output_of, serving
from tiny_models import build

ON_THE_BOARD = [BOARD_PYTHON, "-m", "qiattn_sim.board"]


@pytest.fixture
def address():
    with serving(*ON_THE_BOARD, "qiattn", "serve") as address:
        yield address


def test_the_driver():
    output_of(BOARD_PYTHON, "-m", "pytest", "-q", "tests/board/driver_cases.py")


def test_the_contract():
    tests = "tests/backends/test_contract.py", "tests/backends/test_caches.py"
    output_of(*ON_THE_BOARD, "pytest", "-q", *tests, QIATTN_TEST_BACKENDS="pynq")


def test_the_doctor():
    report = json.loads(output_of(*ON_THE_BOARD, "qiattn", "doctor", "pynq", "--json"))
    assert report["self_test"]["differing"] == report["engine"]["differing"] == 0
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


def test_a_model_decodes_from_a_long_context_through_the_board(tmp_path):
    prompt = torch.randint(2, 50, (1, 2000), generator=torch.Generator().manual_seed(0))

    def decode(backend):
        model = build("llama", max_position_embeddings=2048, initializer_range=0.3)
        enable(model, Config(), backend, search=Search())
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        made = model.generate(prompt, min_new_tokens=8, max_new_tokens=8, **options)
        return made.sequences, torch.stack(made.logits), backend.counters()

    keys.create(key := tmp_path / "key")
    with serving(*ON_THE_BOARD, "qiattn", "serve", f"--key-file={key}") as address:
        with open_backend(address, key_file=key) as board:
            tokens, logits, counted = decode(board)
    expected_tokens, expected_logits, expected = decode(open_backend("model"))
    assert torch.equal(tokens, expected_tokens)
    assert torch.equal(logits, expected_logits)
    assert 0 < counted.tokens_fetched == expected.tokens_fetched < counted.tokens_searched
    assert counted.cycles > 0
