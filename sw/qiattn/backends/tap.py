"""Looks at the rows that go through a backend."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qiattn.backends.base import Backend, Counters, Result, Timings
from qiattn.backends.cache import Cache
from qiattn.backends.engine import Engine
from qiattn.config import Config

Observer = Callable[[np.ndarray, Config, Result], None]


class Tap(Backend):
    """Passes rows on to another backend, and shows them and its answer to each observer.

    It describes itself as that backend does. It asks each time, because a ``tcp://`` backend's
    description changes when its server does. Closing a tap leaves that backend open.
    """

    def __init__(self, backend: Backend, *observers: Observer) -> None:
        super().__init__()
        self._backend = backend
        self._observers = observers

    @property
    def max_row(self) -> int | None:  # type: ignore[override]
        return self._backend.max_row

    @property
    def fixed_point(self) -> bool:  # type: ignore[override]
        return self._backend.fixed_point

    @property
    def simulated(self) -> bool:  # type: ignore[override]
        return self._backend.simulated

    @property
    def engine(self) -> Engine[Any] | None:  # type: ignore[override]
        return self._backend.engine

    def open_cache(self, **sizes: int) -> Cache:
        """That of the backend behind the tap. The observers do not see its steps."""
        return self._backend.open_cache(**sizes)

    def counters(self) -> Counters:
        """Those of the backend behind the tap."""
        return self._backend.counters()

    def timings(self) -> Timings:
        """Those of the backend behind the tap, so the observers' time is left out."""
        return self._backend.timings()

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        result = self._backend.run_with_status(rows, config)
        for observe in self._observers:
            observe(rows, config, result)
        return result
