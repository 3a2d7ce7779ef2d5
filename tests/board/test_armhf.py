"""The base install on the board's kind of processor, under QEMU. `make test` creates .armhf."""

import json

import numpy as np

from qiattn import Config, open_backend
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.service import keys
from running import ROOT, output_of, serving

PYTHON = ROOT / ".armhf/python"
BASE_TESTS = [
    *(f"tests/test_{name}.py" for name in ("config", "logits", "reference", "tile")),
    *(f"tests/backends/test_{name}.py" for name in ("contract", "caches")),
]


def test_its_integers_have_32_bits():
    assert output_of(PYTHON, "-c", "import numpy; print(numpy.intp().nbytes)") == "4\n"


def test_the_base_installs_tests():
    output_of(PYTHON, "-m", "pytest", "-q", *BASE_TESTS, QIATTN_TEST_BACKENDS="model")


def test_the_doctor_finds_the_model_healthy():
    report = json.loads(output_of(PYTHON, "-m", "qiattn", "doctor", "--json"))
    assert report["self_test"]["passed"]
    assert report["engine"]["passed"]


def test_served_with_a_key_its_model_gives_the_hosts_bits(tmp_path):
    rng, model = np.random.default_rng(0), open_backend("model")
    new_keys, values = rng.standard_normal((2, 2, 300, 64), np.float32)

    def attend(backend):
        with backend.open_cache(heads=2, width=64, capacity=300) as cache:
            cache.append(new_keys, values)
            return cache.attend(3 * new_keys[:, 17], Config.paper()).tobytes()

    keys.create(key := tmp_path / "key")
    with serving(
        PYTHON, "-m", "qiattn", "serve", "--backend=model", f"--key-file={key}"
    ) as address:
        with open_backend(address, key_file=key) as board:
            assert "CHACHA20" in board._link._channel._socket.cipher()[0]
            for longest in (20, 500, 16_384) * 3:
                rows, config = random_rows(rng, rng.integers(1, longest, 8)), random_config(rng)
                assert board.run(rows, config).tobytes() == model.run(rows, config).tobytes()
            assert attend(board) == attend(model)
