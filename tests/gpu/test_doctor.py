import pytest

from qiattn.cli import doctor_gpu
from qiattn.diagnostics import kernel_checks, kernel_speed
from qiattn.testbed.shapes import Shape
from qiattn.torch.kernels import gpu
from running import invoke

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TINY = Shape(name="tiny", layers=1, heads=2, key_heads=1, width=32, parameters=0)


@pytest.fixture
def _in_brief(device, monkeypatch):
    monkeypatch.setattr(doctor_gpu, "checked_device", lambda name: device)
    monkeypatch.setattr(doctor_gpu, "why_no_gpu_kernels", lambda device: None)
    monkeypatch.setattr(doctor_gpu, "SHAPES", {"tiny": TINY})
    monkeypatch.setattr(doctor_gpu, "_SOFTMAX_WIDTHS", ())
    cases = [kernel_checks.Case(queries=queries, keys=50) for queries in (1, 9)]
    monkeypatch.setattr(kernel_checks, "attention_cases", lambda: cases)
    monkeypatch.setattr(doctor_gpu, "search_cases", lambda: cases[:1])
    for name, value in {"CONTEXTS": [64], "_ROUNDS": 1, "_MOST_SETS": 1}.items():
        monkeypatch.setattr(kernel_speed, name, value)


@pytest.mark.usefixtures("_in_brief")
def test_it_checks_and_times_each_kernel():
    printed = invoke("doctor", "cuda")
    assert "3 of 3 checks" in printed
    for kernel in ("decode", "search", "prefill", "softmax"):
        assert f"| {kernel} | tiny | 64 | 1 |" in printed


@pytest.mark.usefixtures("_in_brief")
@pytest.mark.parametrize("fault", [lambda inputs, out: out.zero_(), lambda inputs, out: 1 / 0])
def test_a_wrong_or_failing_kernel_is_named(fault, monkeypatch):
    monkeypatch.setattr(gpu, "decode", fault)
    assert "FAILED attention queries=1 keys=50" in invoke("doctor", "cuda", code=1)


def test_an_absent_gpu_is_one_line():
    assert "Error: cannot use cuda:99" in invoke("doctor", "cuda:99", code=1)
