"""Looks at the rows that go through a backend."""

from collections.abc import Callable

import numpy as np

from qiattn.backends.base import Backend, Counters, Result
from qiattn.config import Config

Observer = Callable[[np.ndarray, Config, Result], None]


class Tap(Backend):
    """Passes rows on to another backend, and shows them and its answer to each observer."""

    def __init__(self, backend: Backend, *observers: Observer) -> None:
        super().__init__()
        self._backend = backend
        self._observers = observers

    def counters(self) -> Counters:
        """Those of the backend behind the tap."""
        return self._backend.counters()

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        result = self._backend.run_with_status(rows, config)
        for observe in self._observers:
            observe(rows, config, result)
        return result
