"""Looks at the rows that a model's attention sends to a backend."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from qiattn.backends import Backend, Counters, Result, open_backend
from qiattn.config import Config
from qiattn.torch.switch import enabled

if TYPE_CHECKING:
    from transformers import PreTrainedModel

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


def capture_rows(model: "PreTrainedModel", input_ids: torch.Tensor) -> list[np.ndarray]:
    """The attention logits of one pass under plain softmax, as a backend would be sent them.

    There is one binary16 ``[batch * heads * queries, keys]`` array for each layer, or for each
    block of a long prefill. The model is left with QI-Attn disabled.
    """
    layers: list[np.ndarray] = []
    with open_backend("torch") as backend, torch.no_grad():
        tap = Tap(backend, lambda rows, config, result: layers.append(rows.copy()))
        with enabled(model, Config(iterations=0), tap):
            model(input_ids)
    return layers
