import json

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.image import imread

from qiattn import open_backend
from qiattn.backends.tap import Tap
from qiattn.cli import main

STORY = "The lamp still burned, but the lens stood still. " * 2


@pytest.fixture
def demo(tiny_language_model, tmp_path, monkeypatch):
    monkeypatch.setattr("qiattn.demo.run.STORY", STORY)
    arguments = ["demo", tiny_language_model, "--picture", str(tmp_path / "head.png")]
    return lambda *options: CliRunner().invoke(main, [*arguments, *options], catch_exceptions=False)


def test_every_row_goes_through_the_core_and_is_checked(demo):
    result = demo("--json")
    report = json.loads(result.stdout)
    heads, tokens, decoded = 2, len(STORY), 23
    assert result.exit_code == 0
    assert report["rows_checked"] == heads * (3 * tokens + decoded)
    assert report["rows_differing"] == 0
    assert report["default"]["logits"] == heads * tokens * (tokens + 1) // 2
    assert 0 < report["default"]["rows_amplified"] < report["paper"]["rows_amplified"]
    assert report["default_perplexity"] == pytest.approx(report["softmax_perplexity"], rel=0.05)
    assert report["paper_perplexity"] != pytest.approx(report["softmax_perplexity"], rel=0.001)
    assert imread(report["picture"]).std() > 0.1


def test_one_wrong_bit_fails_the_demo(demo, monkeypatch):
    flips = [1]

    def flip_once(rows, config, result):
        if flips:
            result.probs.view(np.uint16)[3, 0] ^= flips.pop()

    def open_faulty(name, **options):
        backend = open_backend(name, **options)
        return Tap(backend, flip_once) if name == "rtl" else backend

    monkeypatch.setattr("qiattn.cli.demo.open_backend", open_faulty)
    result = demo()
    assert result.exit_code == 1
    assert "Simulated, 8 lanes" in result.stdout
    assert result.stderr.splitlines()[-1].startswith("Error: 1 of ")
