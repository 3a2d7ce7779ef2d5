"""``qiattn bench`` on the paper's models, with random weights."""

import re
import shutil
from pathlib import Path

import attrs
import pytest
import torch

from qiattn.testbed import random_model
from qiattn.testbed.shapes import SHAPES
from running import invoke

QUICKLY = ["--new-tokens=2", "--requests=2", "--warm-up=1", "-o", "run"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shrunk(monkeypatch):
    for name, shape in SHAPES.items():
        small = attrs.evolve(shape, layers=1, heads=2, key_heads=1, width=16)
        monkeypatch.setitem(SHAPES, name, small)


@pytest.mark.parametrize(
    ("name", "published"),
    [("tinyllama", 1_100_048_384), ("phi-3-mini", 3_821_079_552), ("llama-2-7b", 6_738_415_616)],
)
def test_each_is_made_in_place_at_its_published_size(name, published):
    model = random_model.build(name, torch.device("meta"), torch.bfloat16)
    assert model.num_parameters() == published
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.bfloat16)}


@pytest.mark.parametrize("name", SHAPES)
def test_it_is_labelled_wherever_it_is_named(name, shrunk):
    printed = invoke("bench", name, "--prompt-tokens=8", "--dtype=bfloat16", *QUICKLY)
    assert "cpu in bfloat16" in printed
    for text in (printed, invoke("report", "run"), Path("report.html").read_text("utf-8")):
        assert set(re.findall(rf"{name}(.{{17}})", text)) == {" (random weights)"}


def test_a_context_may_pass_the_trained_one(shrunk):
    assert invoke("bench", "TinyLlama", "--prompt-tokens=2100", *QUICKLY, "--json")[
        "random_weights"
    ]


def test_a_folder_of_that_name_comes_first(tiny_language_model):
    shutil.copytree(tiny_language_model, "tinyllama")
    assert not invoke("bench", "tinyllama", *QUICKLY, "--json")["random_weights"]


def test_one_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(random_model, "MEMORY_LIMIT", 16 << 30)
    options = ["--prompt-tokens=16384", "--dtype=float16", *QUICKLY]
    # 12.6 GiB of weights would fit, but not with 8 GiB of cache.
    # 12.6 GiB of weights, and a cache of 8 for each variant.
    assert "needs 28.6 GiB" in invoke("bench", "llama-2-7b", *options, code=1)
    assert not Path("run").exists()
