"""``--device`` and ``--dtype``, as far as they can be tested with no GPU."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from other_device import other_device
from qiattn import Config, InputError
from qiattn.placement import DTYPES, Placement
from qiattn.quality.calibrate import calibrate
from qiattn.quality.evaluate import evaluate
from qiattn.quality.windows import cut_windows
from qiattn.testbed.bench import Bench
from qiattn.testbed.workloads import Workload
from qiattn.texts import STORY, STORY_FILE
from qiattn.torch.devices import checked_device
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn.torch.huggingface.switch import enabled
from running import invoke

COMMANDS = {
    "generate": ["Hello", "--max-new-tokens=2"],
    # Without --brief, a copy of the model would run in another type, as a yardstick.
    "eval": ["--text", STORY_FILE, "--context=32", "--windows=2", "--limit=100", "--brief"],
    "calibrate": ["--text", "long.txt", "--context=64"],
    "bench": ["--prompt-tokens=8", "--new-tokens=2", "--requests=2", "--warm-up=1"],
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("long.txt").write_text(STORY * 8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("command", COMMANDS)
def test_the_model_runs_in_the_type_that_is_recorded(command, dtype, tiny_language_model):
    seen = set()

    def note(module, _inputs, output):
        if isinstance(module, torch.nn.Linear):
            seen.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        found = invoke(command, tiny_language_model, *COMMANDS[command], "--dtype", dtype, "--json")
    assert seen == {getattr(torch, dtype)}
    assert (found["device"], found["dtype"], found["gpu"]) == ("cpu", dtype, None)


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "unknown device 'gpu'"), ("cuda:999", "cannot use cuda:999")]
)
@pytest.mark.parametrize("command", [*COMMANDS, "sweep"])
def test_a_bad_device_is_one_line_before_the_model_is_sought(command, device, message):
    arguments = ["negative", "./absent"] if command == "sweep" else ["./absent", *COMMANDS[command]]
    (line,) = invoke(command, *arguments, "--device", device, code=1).splitlines()
    assert message in line


def test_a_gpu_is_looked_for_by_its_number(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="finds no GPU"):
        checked_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert checked_device("CUDA:1") == torch.device("cuda", 1)
    with pytest.raises(InputError, match="the last GPU here is cuda:1"):
        checked_device("cuda:2")


def test_running_out_of_memory_is_one_line(tiny_language_model, monkeypatch):
    def generate(*_, **__):
        raise torch.cuda.OutOfMemoryError("Tried to allocate 2 GiB\nand much more advice")

    monkeypatch.setattr(LanguageModel, "generate", generate)
    last_line = invoke("generate", tiny_language_model, "a", code=1).splitlines()[-1]
    assert last_line.endswith("too little memory in float32: Tried to allocate 2 GiB")


def _generate(loaded):
    with enabled(loaded.model, Config(), "model"):
        return loaded.generate("Hello", 3).tokens


def _evaluate(loaded):
    windows = cut_windows(loaded, STORY, 32, 2, least=2)
    # transformers cannot load a copy here: it has its own use for the meta device.
    with patch("qiattn.quality.evaluate.loaded_as", lambda model, _: model):
        return evaluate(loaded.model, windows, Config()).comparison.perplexity


def _calibrate(loaded):
    windows = cut_windows(loaded, STORY, 32, 8, least=8)
    return calibrate(loaded.model, "tiny", windows)[1].perplexity


def _bench(loaded):
    workload = Workload(name="w", limit_ms=1, allowed_percent=1, prompt_tokens=8, new_tokens=3)
    return len(Bench(loaded, Config()).serve("qiattn", workload).between_tokens_s)


@pytest.mark.parametrize("work", [_generate, _evaluate, _calibrate, _bench])
def test_no_tensor_is_left_on_the_cpu(work, tiny_language_model):
    loaded = LanguageModel(tiny_language_model, Placement(dtype="float16"))
    expected = work(loaded)
    with other_device() as device:
        loaded.model.to(device)
        assert work(loaded) == pytest.approx(expected, rel=0.01)
        with pytest.raises(RuntimeError, match="two devices"):
            loaded.model(torch.tensor([[1, 2]]))
