"""What tests/gpu/test_kernels.py leaves out for the CPU: its threads, and other processors."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qiattn.diagnostics.kernel_checks import EVERY_SETTING, Case, attention_error
from qiattn.diagnostics.search_checks import search_error
from qiattn.torch import scaled_dot_product_attention
from qiattn.torch.kernels.cpu import launch
from running import output_of


@pytest.mark.parametrize("parts", [1, 2, 3, 7])
def test_any_number_of_threads_gives_the_result(parts, monkeypatch):
    """More parts than there are cores, or pages, are taken over by the threads that exist."""
    for module in ("decode", "prefill"):
        module = sys.modules[f"{launch.__package__}.{module}"]
        monkeypatch.setattr(module, "parts_for", lambda *_: parts)
    step = Case(queries=1, keys=1700, configs=EVERY_SETTING[:6], groups=2, dtype=torch.float32)
    assert attention_error(step, "cpu") < 1
    assert search_error(step, "cpu") <= 1
    assert attention_error(Case(queries=200, keys=200, batch=2), "cpu") < 1


@pytest.mark.parametrize("members", [1, 2, 3, 4, 5])
def test_the_search_takes_any_number_of_heads_in_a_group(members):
    case = Case(queries=1, keys=900, configs=EVERY_SETTING[:members], size=2, dtype=torch.float32)
    assert search_error(case, "cpu") <= 1


@pytest.mark.parametrize("keys", [2000, 20_000])  # the second needs more scratch than is kept
def test_callers_on_several_threads_do_not_disturb_each_other(keys):
    query, key, value = Case(queries=1, keys=keys, configs=EVERY_SETTING, width=16).call("cpu")[:3]
    queries = [query * scale for scale in (1, 0.5, 2)] * 10

    def attend(own):
        return scaled_dot_product_attention(own, key, value)

    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(attend, queries)), list(map(attend, queries)))


def test_every_float16_is_read_as_it_is():
    numbers = torch.arange(1 << 16).short().view(torch.float16).view(256, 1, 1, 256)
    zeros = torch.zeros(256, 1, 1, 16, dtype=torch.float16)
    found = scaled_dot_product_attention(zeros, zeros, numbers)
    is_finite = numbers.isfinite()
    assert torch.equal(found[is_finite], numbers[is_finite])
    assert not found[~is_finite].isfinite().any()


@pytest.mark.slow
def test_a_processor_with_narrow_vectors_and_no_openmp_gives_the_result(tmp_path):
    program = """if True:
        from qiattn.diagnostics.kernel_checks import *
        from qiattn.diagnostics.search_checks import *
        assert all(attention_error(case, "cpu") < 1 for case in attention_cases())
        assert all(search_error(case, "cpu") <= 1 for case in search_cases())
    """
    options = {"NUMBA_CPU_NAME": "generic", "NUMBA_THREADING_LAYER": "workqueue"}
    output_of(sys.executable, "-c", program, NUMBA_CACHE_DIR=str(tmp_path), **options)
