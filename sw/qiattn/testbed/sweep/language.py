"""The measurements that need a model, which each worker loads once."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np
import torch
from dask.system import CPU_COUNT

from qiattn.backends import Backend
from qiattn.errors import InputError
from qiattn.quality.evaluate import Comparison, score
from qiattn.quality.windows import cut_windows
from qiattn.testbed.bench import Bench
from qiattn.testbed.intervals import Estimate
from qiattn.testbed.sweep.columns import bounded, timing_columns
from qiattn.testbed.sweep.study import Point, arrivals_of, config_of, workload_of
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn.torch.huggingface.switch import enabled

_WARM_UP = 2
# It spins until its input closes, so it cannot outlive a worker that is killed.
_SPIN = """import sys, threading
def spin():
    while True: pass
threading.Thread(target=spin, daemon=True).start()
sys.stdin.read()"""

load_model = lru_cache(maxsize=1)(LanguageModel)


def check_fits(loaded: LanguageModel, text: str, points: list[Point]) -> None:
    """Refuse a size before the first point, and not an hour in."""
    longest = max(point["context"] + point.get("new_tokens", 0) for point in points)
    if loaded.context and longest > loaded.context:
        raise InputError(
            f"a point of {longest} tokens exceeds the {loaded.context} of {loaded.name}"
        )
    if "scored_tokens" in points[0]:
        try:
            cut_windows(loaded, text, max(point["context"] for point in points), 2, least=2)
        except InputError as error:
            raise InputError(str(error).replace("--context", "--set context=N")) from error


def measure_quality(
    loaded: LanguageModel, text: str, point: Point, backend: Backend | None
) -> dict[str, float]:
    """Perplexity beside softmax's on the same windows."""
    windows, baseline = _baseline(loaded, text, point["context"], point["scored_tokens"])
    with enabled(loaded.model, config_of(point), backend or "torch"):
        found = Comparison.of(baseline, score(loaded.model, windows))
    return {
        "windows": found.windows,
        "softmax_perplexity": found.baseline,
        "qiattn_perplexity": found.perplexity,
    } | bounded("perplexity_change", Estimate(found.change, *found.interval))


def measure_latency(
    loaded: LanguageModel, point: Point, backend: Backend | None
) -> dict[str, float]:
    """A bench, with softmax interleaved."""
    bench, workload = Bench(loaded, config_of(point), backend), workload_of(point)
    requests = bench.requests(workload, arrivals_of(point), point["requests"], _WARM_UP)
    samples = [sample for pair in bench.run(workload, requests) for sample in pair]
    return timing_columns(samples, point["limit_ms"])


@contextmanager
def busy_host(per_core: int) -> Iterator[None]:
    """Keep this many other processes spinning for each core."""
    with ExitStack() as stack:
        for _ in range(per_core * CPU_COUNT):
            command = [sys.executable, "-I", "-S", "-c", _SPIN]
            spinner = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
            stack.callback(stack.enter_context(spinner).kill)
        yield


@lru_cache(maxsize=32)
def _baseline(
    loaded: LanguageModel, text: str, context: int, tokens: int
) -> tuple[torch.Tensor, np.ndarray]:
    windows = cut_windows(loaded, text, context, max(2, tokens // context), least=2)
    return windows, score(loaded.model, windows)
