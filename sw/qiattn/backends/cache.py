"""What every backend's cache does alike: check the input, keep within its size, and count."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from qiattn.config import Config, head_configs
from qiattn.errors import DeviceError, InputError
from qiattn.search import Search, check_search

if TYPE_CHECKING:
    from qiattn.backends.base import Backend

_Self = TypeVar("_Self", bound="Cache")
_LIMITS = {"heads": 1024, "width": 256, "capacity": 1 << 24}
_LARGEST = float(np.finfo(np.float32).max)


class Cache(ABC):
    """One layer of one sequence, kept behind a backend. ``Backend.open_cache`` makes one.

    Attributes:
        heads: key/value heads.
        width: channels in a query, a key and a value.
        capacity: the most tokens that it takes.
        length: the tokens that it holds.
        fetched: for each key/value head, the tokens that the last step fetched.
    """

    def __init__(self, backend: "Backend", heads: int, width: int, capacity: int) -> None:
        for (name, most), size in zip(_LIMITS.items(), (heads, width, capacity), strict=True):
            if isinstance(size, bool) or not isinstance(size, Integral) or not 1 <= size <= most:
                raise InputError(f"{name} must be an integer from 1 to {most:,}, not {size!r}")
        self.heads, self.width, self.capacity = int(heads), int(width), int(capacity)
        self.length, self._backend, self._closed = 0, backend, False
        self.fetched = np.zeros(self.heads, np.int64)

    def append(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Add ``[heads, tokens, width]`` keys and values. If they are refused, none is added."""
        keys, values = _numbers("keys", keys), _numbers("values", values)
        if (
            keys.shape != values.shape
            or keys.ndim != 3
            or keys.shape[::2] != (self.heads, self.width)
        ):
            raise InputError(
                f"keys and values must both be [{self.heads}, tokens, {self.width}], "
                f"not {list(keys.shape)} and {list(values.shape)}"
            )
        with self._backend._exclusive():
            self._check_open()
            if (length := self.length + keys.shape[1]) > self.capacity:
                raise InputError(f"the cache is full: {length} tokens exceed its {self.capacity}")
            self._append(keys, values)
            self.length = length

    def attend(
        self,
        queries: ArrayLike,
        config: Config | Sequence[Config] = Config(),
        search: Search | None = Search(),
        *,
        scale: float | None = None,
    ) -> np.ndarray:
        """The newest token's attention over all tokens, as float32 ``[query heads, width]``.

        Args:
            queries: ``[query heads, width]``. Consecutive ones share a key/value head.
            config: the operator's settings, or one for each query head.
            search: None reads everything, as level 0 does.
            scale: of the logits. By default it is ``width ** -0.5``.
        """
        batch: Any = [queries]
        return np.asarray(attend_all([self], batch, config, search, scale=scale)[0])

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """What its keys and values stand for, as float32 ``[heads, tokens, width]``."""
        with self._backend._exclusive():
            self._check_open()
            both = np.empty((2, self.heads, self.length, self.width), np.float32)
            if self.length:
                self._read_into(both)
        return both[0], both[1]

    def copy(self: _Self, capacity: int | None = None) -> _Self:
        """Another cache with the same bits, and perhaps another capacity."""
        other = self._empty(self.capacity if capacity is None else capacity)
        try:
            if other.capacity < self.length:
                raise InputError(
                    f"the cache's {self.length} tokens exceed a capacity of {capacity}"
                )
            with self._backend._exclusive():
                self._check_open()
                self._copy_to(other)
                other.length = self.length
        except BaseException:
            other.close()
            raise
        return other

    def crop(self, length: int) -> None:
        """Keep only the first tokens."""
        if isinstance(length, bool) or not isinstance(length, Integral) or length < 0:
            raise InputError(f"length must be an integer, 0 or more, not {length!r}")
        with self._backend._exclusive():
            self._check_open()
            if length < self.length:
                self._crop(int(length))
                self.length = int(length)

    def close(self) -> None:
        """Free its memory. Closing twice is harmless."""
        self._closed = True

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        self._backend._check_open()
        if self._closed:
            raise DeviceError("the cache is closed")

    @classmethod
    def _attend_all(
        cls: type[_Self],
        caches: Sequence[_Self],
        queries: Sequence[np.ndarray],
        configs: tuple[Config, ...],
        search: Search,
        scale: float,
    ) -> list[np.ndarray]:
        """For a backend that can do better than one cache after another."""
        pairs = zip(caches, queries, strict=True)
        return [cache._attend(own, configs, search, scale) for cache, own in pairs]

    @abstractmethod
    def _append(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Take checked float32 arrays."""

    @abstractmethod
    def _attend(
        self, queries: np.ndarray, configs: tuple[Config, ...], search: Search, scale: float
    ) -> np.ndarray:
        """Answer checked float32 queries, set ``fetched``, and add to the backend's counters."""

    @abstractmethod
    def _read_into(self, both: np.ndarray) -> None:
        """Fill ``[keys and values, heads, tokens, width]``. There is at least one token."""

    @abstractmethod
    def _empty(self: _Self, capacity: int) -> _Self:
        """A new cache in the same place, for the same heads."""

    @abstractmethod
    def _copy_to(self: _Self, other: _Self) -> None:
        """Fill a cache from :meth:`_empty`."""

    @abstractmethod
    def _crop(self, length: int) -> None:
        """Go back to fewer tokens than it has."""


def attend_all(
    caches: Sequence[Cache],
    queries: ArrayLike,
    config: Config | Sequence[Config] = Config(),
    search: Search | None = Search(),
    *,
    scale: float | None = None,
) -> np.ndarray:
    """:meth:`Cache.attend` for a batch, in one round trip to the caches' backend.

    ``queries`` and the result are ``[caches, query heads, width]``.
    """
    if len({(cache._backend, cache.heads, cache.width) for cache in caches}) != 1:
        raise InputError("a batch needs one or more caches, of one backend and one shape of head")
    first, queries = caches[0], _numbers("queries", queries)
    shape = queries.shape[1:]
    if shape[1:] != (first.width,) or shape[0] % first.heads or not shape[0]:
        raise InputError(
            f"queries must be [a multiple of {first.heads}, {first.width}], not {list(shape)}"
        )
    if len(queries) != len(caches):
        raise InputError(f"{len(caches)} caches need as many sets of queries, not {len(queries)}")
    configs = head_configs(config, (shape[0], 1, 1))
    check_search(search)
    scale = first.width**-0.5 if scale is None else scale
    if not isinstance(scale, Real) or not 0 < float(scale) < _LARGEST:
        raise InputError(f"scale must be a finite number above 0, not {scale!r}")
    with first._backend._exclusive():
        for cache in caches:
            cache._check_open()
            if not cache.length:
                raise InputError("the cache is empty: append a token first")
        settings = configs, search or Search(0), float(scale)
        return np.stack(first._attend_all(caches, list(queries), *settings))


def _numbers(name: str, given: ArrayLike) -> np.ndarray:
    """A copy in float32, so that what is checked is what is used."""
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must be real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        array = np.array(array, np.float32, order="C")
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite in float32")
    return array
