"""Generated caches through a backend's engine, against the reference and the fixed-point model."""

import time
from statistics import median

import attrs
import numpy as np

from qiattn.backends import Backend, open_backend
from qiattn.config import Config
from qiattn.engine.formats import MOST_GROUP, WIDTHS
from qiattn.search import PAGE, Search, search_reference

#: The most that a step's output may be from the reference's, over its size. Eight bits cost 1.5%.
ERROR_LIMIT = 0.08
_CONTEXTS = (1024, 4096, 8192)
_TIMED_STEPS = 5


@attrs.frozen(kw_only=True)
class StepTiming:
    """One layer's step: its measured seconds, and the share fetched, cycles and bytes counted."""

    tokens: int
    median_s: float
    fetched: float
    cycles: int
    bytes_read: int


@attrs.frozen(kw_only=True)
class EngineReport:
    """The outcome of :func:`examine`.

    Attributes:
        steps: steps checked.
        worst_error: from the reference.
        differing: steps with any bit unlike the fixed-point model's; None for the model itself.
    """

    steps: int
    worst_error: float
    differing: int | None
    timings: list[StepTiming]

    @property
    def passed(self) -> bool:
        """Whether every step was right."""
        return self.worst_error <= ERROR_LIMIT and not self.differing


def examine(backend: Backend) -> EngineReport:
    """Check steps across a page's edge at each width, and then time some at long contexts."""
    rng, model = np.random.default_rng(0), open_backend("model")
    errors, differing = [], 0
    for width, group in zip(WIDTHS, (MOST_GROUP, 3, 1), strict=True):
        queries, keys, values = _generated(rng, 2, group, 4 * PAGE + 1, width)
        sizes = {"heads": 2, "width": width, "capacity": keys.shape[1]}
        with backend.open_cache(**sizes) as cache, model.open_cache(**sizes) as twin:
            for stop, search in ((4 * PAGE, Search(0)), (4 * PAGE + 1, Search())):
                new = keys[:, cache.length : stop], values[:, cache.length : stop]
                cache.append(*new)
                twin.append(*new)
                got, expected = (each.attend(queries, search=search) for each in (cache, twin))
                differing += got.tobytes() != expected.tobytes()
                errors.append(_error(got, queries, keys[:, :stop], values[:, :stop], search))
    return EngineReport(
        steps=len(errors),
        worst_error=max(errors),
        differing=None if isinstance(backend, type(model)) else differing,
        timings=_time_steps(backend, rng),
    )


def _generated(
    rng: np.random.Generator, heads: int, group: int, tokens: int, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As in a real model, a group's queries are alike, and the first token draws much attention."""
    keys, values = rng.standard_normal((2, heads, tokens, width), np.float32)
    shared = 2 * rng.standard_normal((heads, 1, width), np.float32)
    keys[:, :1] = 2.5 * shared / width**0.5
    queries = shared + 0.5 * rng.standard_normal((heads, group, width), np.float32)
    return queries.reshape(-1, width), keys, values


def _error(
    got: np.ndarray, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, search: Search
) -> float:
    heads = zip(np.split(queries, len(keys)), keys, values, strict=True)
    configs, scale = [Config()] * (len(queries) // len(keys)), keys.shape[2] ** -0.5
    found = [search_reference(*head, configs, search, scale=scale) for head in heads]
    expected = np.concatenate([each.output for each in found])
    return float(np.nan_to_num(np.linalg.norm(got - expected) / np.linalg.norm(expected), nan=1))


def _time_steps(backend: Backend, rng: np.random.Generator) -> list[StepTiming]:
    queries, keys, values = _generated(rng, 3, 3, _CONTEXTS[-1], 64)
    timings = []
    with backend.open_cache(heads=3, width=64, capacity=_CONTEXTS[-1]) as cache:
        for tokens in _CONTEXTS:
            cache.append(keys[:, cache.length : tokens], values[:, cache.length : tokens])
            steps = 1 if backend.simulated else _TIMED_STEPS
            before, seconds = backend.counters(), []
            for _ in range(steps):
                began = time.perf_counter()
                cache.attend(queries)
                seconds.append(time.perf_counter() - began)
            after = backend.counters()
            timings.append(
                StepTiming(
                    tokens=tokens,
                    median_s=median(seconds),
                    fetched=float(cache.fetched.mean()) / tokens,
                    cycles=(after.cycles - before.cycles) // steps,
                    bytes_read=(after.bytes_read - before.bytes_read) // steps,
                )
            )
    return timings
