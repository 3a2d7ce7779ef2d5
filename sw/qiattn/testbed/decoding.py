"""Greedy decoding, and a long start of a prompt that is prefilled once for many requests."""

import copy
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from qiattn.torch.devices import wait_for
from qiattn.torch.huggingface.cache import PagedLayer
from qiattn.torch.huggingface.language_model import step

#: A prompt of this many tokens makes the kernels compile, at a small part of a long one's cost.
WARM_UP_TOKENS = 600


@torch.no_grad()
def greedy(model: Any, ids: Tensor, cache: Any = None) -> Iterator[Tensor]:
    """The ``[batch, 1]`` tokens that follow the cache's and ``ids``, without end."""
    while True:
        logits, cache = step(model, ids, cache)
        ids = logits.argmax(-1)
        wait_for(ids.device)  # as a server must, before it can send the token
        yield ids


class Prefix:
    """Prefills ``[batch, tokens]`` ids with the attention that the model has now.

    Attributes:
        tokens: in each sequence.
        seconds: how long the prefill took.
    """

    @torch.no_grad()
    def __init__(self, model: Any, ids: Tensor) -> None:
        ids = ids.to(model.device)
        wait_for(ids.device)
        start = perf_counter()
        _, self._cache = step(model, ids)
        wait_for(ids.device)
        self.tokens, self.seconds = ids.shape[1], perf_counter() - start

    def cache(self) -> Any:
        """A cache of just these tokens, which may be added to until this is next called.

        Cropping leaves a plain cache as a strided view. The next step copies it into one piece,
        as every step does, so no attention reads the view.
        """
        cache = self._cache
        if type(cache) is not DynamicCache or any(
            type(layer) not in (DynamicLayer, PagedLayer) for layer in cache.layers
        ):
            # A sliding window or a recurrent state has dropped what cropping would bring back.
            return copy.deepcopy(cache)
        if added := cache.get_seq_length() - self.tokens:
            cache.crop(-added)
        return cache
