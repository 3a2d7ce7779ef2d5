"""What every backend does alike: check the input, convert it, and count."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qiattn.config import Config, check_config
from qiattn.errors import DeviceError, InputError
from qiattn.formats import HALF_NEG_INF
from qiattn.logits import MASK_GAP, check_logits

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


@attrs.frozen(kw_only=True)
class Counters:
    """Totals since the backend was opened.

    Attributes:
        cycles: clock cycles with a tile in the core; 0 for a backend with no clock.
        rows: rows answered.
        elements: logits processed. A core is never sent a row's trailing masks.
        stalls: cycles in which the core had output ready and the receiver did not take it.
        errors: tiles that the core answered with an error.
    """

    cycles: int = 0
    rows: int = 0
    elements: int = 0
    stalls: int = 0
    errors: int = 0


class Backend(ABC):
    """Runs the operator on numpy arrays. Threads may share one; their calls take turns."""

    #: The longest row taken, or None for no limit.
    max_row: int | None = None
    #: Whether its results equal the fixed-point model's, bit for bit.
    fixed_point = True
    #: Whether a simulator stands in for the hardware, so that its wall time means nothing.
    simulated = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = False
        self._rows = 0
        self._elements = 0

    def run(self, logits: ArrayLike, config: Config = Config()) -> np.ndarray:
        """Apply the operator over the last axis, giving binary16 of the same shape."""
        return self.run_with_status(logits, config).probs

    def run_with_status(self, logits: ArrayLike, config: Config = Config()) -> Result:
        """Like :meth:`run`, with the steps applied to each row as well."""
        check_config(config)
        array = check_logits(logits)
        if self.max_row is not None and array.shape[-1] > self.max_row:
            raise InputError(
                f"a row of {array.shape[-1]} logits is too long: the limit is {self.max_row}"
            )
        rows = _to_binary16(array.reshape(-1, array.shape[-1]))
        with self._exclusive():
            if self._closed:
                raise DeviceError("the backend is closed")
            probs, steps = self._compute(rows, config)
            self._rows += len(rows)
            self._elements += rows.size
        return Result(probs.reshape(array.shape), steps.reshape(array.shape[:-1]))

    def counters(self) -> Counters:
        """Totals since the backend was opened."""
        return Counters(rows=self._rows, elements=self._elements)

    def close(self) -> None:
        """Release what the backend holds. Closing twice is harmless."""
        self._closed = True

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise DeviceError(f"another thread has held the backend for {_LOCK_TIMEOUT_S:.0f} s")
        try:
            yield
        finally:
            self._lock.release()

    @abstractmethod
    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        """Answer a checked, contiguous, two-dimensional binary16 array."""


def head_configs(config: Config | Sequence[Config], shape: Sequence[int]) -> tuple[Config, ...]:
    """The settings of each head of ``[..., heads, queries, keys]``, or the one that all share."""
    if isinstance(config, Config):
        return (config,)
    configs = tuple(config) if isinstance(config, Sequence) else (config,)
    for each in configs:
        check_config(each)
    if len(shape) < 3:
        raise InputError(
            "a config for each head needs logits of [..., heads, queries, keys],"
            f" not of shape {tuple(shape)}"
        )
    if len(configs) != shape[-3]:
        raise InputError(f"there are {len(configs)} configs for {shape[-3]} heads")
    return configs


def sent_lengths(rows: np.ndarray) -> np.ndarray:
    """Each binary16 row's length without its trailing -inf, and at least 1."""
    kept = rows.view(np.uint16) != HALF_NEG_INF
    kept[:, 0] = True
    return np.asarray(rows.shape[1] - kept[:, ::-1].argmax(axis=1))


def _to_binary16(rows: np.ndarray) -> np.ndarray:
    if rows.dtype == np.float16:
        return np.ascontiguousarray(rows)
    # Binary16 is finest near zero, so that is where the logits that matter go.
    wide = rows.astype(np.promote_types(rows.dtype, np.float32), order="C")
    top = wide.max(axis=1, keepdims=True)
    with np.errstate(over="ignore"):  # a mask of finfo.min may overflow, to -inf
        wide -= np.where(np.isfinite(top), top, 0)
    wide[wide < -MASK_GAP] = -np.inf
    return wide.astype(np.float16)
