"""The measurements that need a model, which each worker loads once."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from dask.system import CPU_COUNT

from qiattn.backends import Backend
from qiattn.errors import InputError
from qiattn.quality.evaluate import Comparison, evaluate, score
from qiattn.quality.windows import cut_windows
from qiattn.search import LONGEST_UNSEARCHED
from qiattn.testbed.bench import Bench
from qiattn.testbed.intervals import Estimate
from qiattn.testbed.sweep.columns import bounded, timing_columns
from qiattn.testbed.sweep.study import Point, arrivals_of, config_of, search_of, workload_of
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
    """Perplexity beside softmax's on the same windows. A search or a tail also gives KL."""
    context, tail, search = point["context"], point["scored_tail"], search_of(point)
    count = max(2, point["scored_tokens"] // (tail or context))
    if not (search or tail):
        # Points share softmax's losses. The distributions that KL needs are too large to keep.
        windows, baseline = _baseline(loaded, text, context, count)
        with enabled(loaded.model, config_of(point), backend or "torch"):
            return _perplexity_columns(Comparison.of(baseline, score(loaded.model, windows)))
    windows, config = cut_windows(loaded, text, context, count, least=2), config_of(point)
    found = evaluate(
        loaded.model, windows, config, backend, search=search, scored=tail or None, brief=True
    )
    columns = _perplexity_columns(found.comparison) | {"kl": found.kl, "top1": found.top1}
    if search:
        columns |= {"search_kl": found.search_kl, "fetched_share": found.fetched_share}
        columns["too_short_to_search"] = context <= LONGEST_UNSEARCHED
    return columns


def _perplexity_columns(found: Comparison) -> dict[str, Any]:
    return {
        "windows": found.windows,
        "softmax_perplexity": found.baseline,
        "qiattn_perplexity": found.perplexity,
    } | bounded("perplexity_change", Estimate(found.change, *found.interval))


def measure_latency(
    loaded: LanguageModel, text: str, point: Point, backend: Backend | None
) -> dict[str, float]:
    """A bench, with softmax interleaved."""
    bench = Bench(loaded, config_of(point), backend, search_of(point), text)
    workload = workload_of(point)
    requests = bench.requests(workload, arrivals_of(point), point["requests"], _WARM_UP)
    samples = [sample for pair in bench.run(workload, requests) for sample in pair]
    return timing_columns(samples, point["limit_ms"]) | bench.details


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
    loaded: LanguageModel, text: str, context: int, count: int
) -> tuple[torch.Tensor, np.ndarray]:
    windows = cut_windows(loaded, text, context, count, least=2)
    return windows, score(loaded.model, windows)
