"""Settings and fixtures for the whole suite."""

import os
from collections import Counter
from importlib.util import find_spec
from itertools import chain

import pytest
from hypothesis import settings

# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=thorough searches afresh and for longer.
settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None)
settings.register_profile("thorough", max_examples=2000, deadline=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Two test processes share the cores. A thread that spins while it waits would stall the other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Without a GPU, tests/gpu runs in Triton's interpreter. Triton reads this as it is imported,
# and transformers imports it, so the setting must be made before any test is collected.
if find_spec("triton"):
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"

# `make quick` leaves out the tests that are marked slow. Every test under these paths is.
SLOW_PATHS = (
    "tests/backends/test_build_cache.py",
    "tests/backends/test_caches.py",
    "tests/backends/test_rtl.py",
    "tests/board/",
    "tests/cli/",
    "tests/fixed/test_real_rows.py",
    "tests/gpu/",
    "tests/hls/",
    "tests/hw/test_bitstream.py",
    "tests/hw/test_engine.py",
    "tests/hw/test_formal.py",
    "tests/hw/test_latency.py",
    "tests/hw/test_package.py",
    "tests/hw/test_softmax_only.py",
    "tests/hw/test_synth.py",
    "tests/hw/test_verilog.py",
    "tests/norms/",
    "tests/quality/",
    "tests/qvit/",
    "tests/rtos/",
    "tests/service/",
    "tests/test_docs.py::test_its_examples_run",
    "tests/test_notebooks.py",
    "tests/test_wheel.py",
    "tests/testbed/",
)
QUICK_BUDGET_S = 120


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes over 3 s, or needs more than `make setup`")


def pytest_itemcollected(item):
    if item.nodeid.startswith(SLOW_PATHS):
        item.add_marker("slow")


def pytest_terminal_summary(terminalreporter):
    """Say when `make quick` outgrows its time. That depends on the machine, so nothing fails."""
    seconds = Counter()
    for report in chain.from_iterable(terminalreporter.stats.values()):
        is_ours = isinstance(report, pytest.TestReport) and report.nodeid.startswith("tests/")
        if is_ours and "slow" not in report.keywords:
            seconds[report.nodeid] += report.duration
    if seconds.total() > QUICK_BUDGET_S:
        title = f"the quick tests took {seconds.total():.0f} s: mark some as slow"
        terminalreporter.section(title, yellow=True)
        for name, taken in seconds.most_common(10):
            terminalreporter.line(f"{taken:5.1f} s  {name}")


@pytest.fixture(scope="session")
def tiny_language_model(tmp_path_factory):
    """The folder of a small random Llama with a byte tokenizer, which loads with no download."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tiny_language_model")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = LlamaConfig(
        vocab_size=len(alphabet),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.5,  # large weights give peaked attention, which gets amplified
        eos_token_id=None,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(sizes).save_pretrained(folder)
    return str(folder)
