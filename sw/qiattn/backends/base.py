"""What every backend does alike: check the input, convert it, and count."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qiattn.config import Config, head_configs
from qiattn.errors import DeviceError, InputError
from qiattn.formats import HALF_NEG_INF
from qiattn.logits import check_logits, to_binary16

if TYPE_CHECKING:
    from qiattn.backends.cache import Cache
    from qiattn.backends.engine import Engine

_Self = TypeVar("_Self", bound="Backend")
_LOCK_TIMEOUT_S = 600.0


class Result(NamedTuple):
    """Binary16 probabilities, and the signed steps applied to each row (0: plain softmax)."""

    probs: np.ndarray
    steps: np.ndarray

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "Result":
        """The answer for fully masked rows, to be filled in."""
        return cls(np.zeros(shape, np.float16), np.zeros(shape[:-1], np.int8))

    def rows_unlike(self, other: "Result") -> int:
        """How many rows differ from the other's in any bit, or in their steps."""
        bits_differ = self.probs.view(np.uint16) != other.probs.view(np.uint16)
        return int(np.count_nonzero(bits_differ.any(axis=-1) | (self.steps != other.steps)))


class Span(NamedTuple):
    """Consecutive rows that share their settings."""

    start: int
    stop: int
    config: Config

    def parts(self, most_rows: int) -> list[slice]:
        """Its rows, cut into parts of at most ``most_rows``, and of one row at the least."""
        size = max(1, most_rows)
        return [slice(at, min(at + size, self.stop)) for at in range(self.start, self.stop, size)]


@attrs.frozen(kw_only=True)
class Counters:
    """Totals since the backend was opened.

    Attributes:
        cycles: clock cycles with a tile in the core; 0 for a backend with no clock.
        rows: rows answered.
        elements: logits processed. A core is never sent a row's trailing masks.
        stalls: cycles in which the core had output ready and the receiver did not take it.
        errors: tiles that the core answered with an error.
        tokens_searched: tokens that steps on its caches have seen, counted for each key/value head.
        tokens_fetched: those of them whose keys and values were read.
        bytes_read: of rows and of pages' summaries, by those steps.
    """

    cycles: int = 0
    rows: int = 0
    elements: int = 0
    stalls: int = 0
    errors: int = 0
    tokens_searched: int = 0
    tokens_fetched: int = 0
    bytes_read: int = 0


@attrs.define(kw_only=True)
class Timings:
    """Where a backend's calls have spent their time, in seconds, since it was opened.

    Attributes:
        requests: tiles that a server has answered.
        packing_s: on this machine, making requests and reading replies.
        waiting_s: on this machine, sending requests and waiting for replies.
        queue_s: at a server, behind other clients.
        backend_s: in the core or what stands for it, here or at a server.
    """

    requests: int = 0
    packing_s: float = 0.0
    waiting_s: float = 0.0
    queue_s: float = 0.0
    backend_s: float = 0.0

    @property
    def link_s(self) -> float:
        """The waiting that the queue and the backend do not explain."""
        return max(0.0, self.waiting_s - self.queue_s - self.backend_s)


class Backend(ABC):
    """Runs the operator on numpy arrays. Threads may share one; their calls take turns."""

    #: The longest row taken, or None for no limit.
    max_row: int | None = None
    #: Whether its results equal the fixed-point model's, bit for bit.
    fixed_point = True
    #: Whether a simulator stands in for the hardware, so that its wall time means nothing.
    simulated = False
    #: The name and options that open another like it. None if it stands for a connection or a
    #: device, or was not opened by name.
    recipe: tuple[str, dict[str, Any]] | None = None
    #: What keeps its caches, if an attention engine does.
    engine: "Engine[Any] | None" = None
    #: Whether it is handed rows of any type, and calls ``to_binary16`` on a part at a time.
    _converts_rows = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = False
        self._rows = 0
        self._elements = 0
        self._computing_s = self._packing_s = 0.0

    def run(self, logits: ArrayLike, config: Config | Sequence[Config] = Config()) -> np.ndarray:
        """Apply the operator over the last axis, giving binary16 of the same shape.

        ``config`` may be a sequence with one for each head of ``[..., heads, queries, keys]``.
        """
        return self.run_with_status(logits, config).probs

    def run_with_status(
        self, logits: ArrayLike, config: Config | Sequence[Config] = Config()
    ) -> Result:
        """Like :meth:`run`, with the steps applied to each row as well."""
        array = check_logits(logits)
        configs = head_configs(config, array.shape)
        if self.max_row is not None and array.shape[-1] > self.max_row:
            raise InputError(
                f"a row of {array.shape[-1]} logits is too long: the limit is {self.max_row}"
            )
        if all(other == configs[0] for other in configs[1:]):
            return self._run_heads(array, configs[:1])
        probs, steps = self._run_heads(np.moveaxis(array, -3, 0), configs)
        return Result(
            np.ascontiguousarray(np.moveaxis(probs, 0, -3)),
            np.ascontiguousarray(np.moveaxis(steps, 0, -2)),
        )

    def open_cache(self, *, heads: int, width: int, capacity: int) -> "Cache":
        """An empty cache for one layer of one sequence, which decode steps search.

        Args:
            heads: key/value heads.
            width: channels in each.
            capacity: the most tokens that it will hold.
        """
        from qiattn.backends.engine_cache import EngineCache

        return EngineCache(self, heads, width, capacity)

    def counters(self) -> Counters:
        """Totals since the backend was opened."""
        return self._with_steps({"rows": self._rows, "elements": self._elements})

    def timings(self) -> Timings:
        """Totals since the backend was opened."""
        waiting_s = self._computing_s - self._packing_s
        return Timings(packing_s=self._packing_s, waiting_s=waiting_s, backend_s=waiting_s)

    def close(self) -> None:
        """Release what the backend holds. Closing twice is harmless."""
        self._closed = True

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise DeviceError("the backend is closed")

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise DeviceError(f"another thread has held the backend for {_LOCK_TIMEOUT_S:.0f} s")
        try:
            yield
        finally:
            self._lock.release()

    def _with_steps(self, *counted: Mapping[str, int]) -> Counters:
        """The sum of these counts and of what its caches' steps have counted."""
        totals = Counter(self.engine.counts if self.engine else {})
        for each in counted:
            totals.update(each)
        return Counters(**totals)

    def _give_back(self, pieces: Sequence[int]) -> None:
        """Free a cache's memory from a finaliser, which may interrupt a call that has the lock."""
        assert self.engine is not None
        self.engine.free(pieces)
        if self._lock.acquire(blocking=False):
            try:
                with suppress(DeviceError):
                    self.engine.tidy()
            finally:
                self._lock.release()

    def _run_heads(self, array: np.ndarray, configs: tuple[Config, ...]) -> Result:
        """Answer checked logits, of which each config takes an equal share of the rows in turn."""
        rows = array.reshape(-1, array.shape[-1])
        if not self._converts_rows:
            rows = to_binary16(rows)
        spans, start = [], 0
        for config, heads in groupby(configs):
            stop = start + len(list(heads)) * len(rows) // len(configs)
            spans.append(Span(start, stop, config))
            start = stop
        with self._exclusive():
            self._check_open()
            began = perf_counter()
            if len(spans) == 1:
                probs, steps = self._compute(rows, configs[0])
            else:
                probs, steps = self._compute_spans(rows, spans)
            self._computing_s += perf_counter() - began
            self._rows += len(rows)
            self._elements += rows.size
        return Result(probs.reshape(array.shape), steps.reshape(array.shape[:-1]))

    def _compute_spans(self, rows: np.ndarray, spans: Sequence[Span]) -> Result:
        """Like :meth:`_compute`, for rows whose settings differ."""
        result = Result.zeros(rows.shape)
        for start, stop, config in spans:
            part = slice(start, stop)
            result.probs[part], result.steps[part] = self._compute(rows[part], config)
        return result

    @abstractmethod
    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        """Answer a checked, contiguous, two-dimensional binary16 array."""


def sent_lengths(rows: np.ndarray) -> np.ndarray:
    """Each binary16 row's length without its trailing -inf, and at least 1."""
    bits = rows.view(np.uint16)
    if (bits[:, -1] != HALF_NEG_INF).all():
        return np.full(len(rows), rows.shape[1])
    kept = np.not_equal(bits, HALF_NEG_INF, order="C")
    kept[:, 0] = True
    # As a string, a row of flags ends at its last 1: many times quicker than a reversed argmax.
    return np.char.str_len(kept.view(f"S{rows.shape[1]}"))[:, 0]
