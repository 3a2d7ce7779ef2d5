"""Bad places, damaged files and Ctrl-C: each is named, early, and leaves nothing behind."""

import shutil
from pathlib import Path

import pytest

from qiattn.runs.store import Run
from qiattn.texts import STORY_FILE
from running import invoke


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "bench ./absent -o file/run",
        "project ./absent -o file/run",
        "norms ./absent -o file/run",
        "sweep overshoot -o file/run",
        "demo ./absent --picture file/head.png",
        f"eval ./absent --text {STORY_FILE} --picture file/heads.png",
        f"calibrate ./absent --text {STORY_FILE} -o file/plan.json",
        "verilog -o file/core.v",
        "keygen --key-file file/key",
    ],
)
def test_a_bad_place_shows_before_any_work(command):
    Path("file").touch()
    assert "file is not a folder" in invoke(*command.split(), code=1)


@pytest.mark.parametrize(
    "command",
    [
        "generate ./absent prompt",
        "bench ./absent -o run",
        "project ./absent -o run",
        "norms ./absent -o run",
        "sweep negative ./absent -o run",
        f"eval ./absent --text {STORY_FILE}",
    ],
)
def test_a_missing_model_is_named_and_leaves_nothing(command, tmp_path):
    assert "there is no such folder" in invoke(*command.split(), code=1)
    assert list(tmp_path.iterdir()) == []


def test_a_damaged_model_is_named(tiny_language_model):
    folder = Path(shutil.copytree(tiny_language_model, "model"))
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(weights[:-100])
    assert "cannot load the language model" in invoke("generate", folder, "a", code=1)


def test_a_model_without_its_tokenizer_is_named():
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)).save_pretrained("model")
    assert "it has no tokenizer" in invoke("generate", "model", "a", code=1)


@pytest.mark.parametrize("content", [b"", bytes(range(256))])
@pytest.mark.parametrize(
    "command", ["qasm bad.pt --load 1", "train bad.npz", "train bad.npy --labels bad.npy"]
)
def test_nobody_is_told_to_unpickle_a_damaged_file(command, content):
    name = command.split()[1]
    Path(name).write_bytes(content)
    (line,) = invoke("qvit", *command.split(), code=1).splitlines()
    assert name in line
    assert "pickle" not in line
    assert "weights_only" not in line


def test_nan_is_no_number():
    assert "not a number" in invoke("project", "tinyllama", "--shared-load=nan", code=2)


@pytest.mark.parametrize("batches", [0, 1])
def test_ctrl_c_keeps_a_run_only_if_it_holds_something(batches, monkeypatch):
    add, allowed = Run.add, [None] * batches

    def add_until_interrupted(run, samples):
        if not allowed:
            raise KeyboardInterrupt
        add(run, samples)
        allowed.pop()

    monkeypatch.setattr(Run, "add", add_until_interrupted)
    printed = invoke("project", "tinyllama", "--requests=1500", "-o", "run", code=1)
    assert Path("run").exists() == ("What finished is in run" in printed) == bool(batches)
    if batches:
        (found,) = invoke("report", "run", "--json")["runs"]
        assert (found["complete"], found["requests"]) == (False, 1000)
