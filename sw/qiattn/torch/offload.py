"""Sends a tensor of logits through a backend."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.errors import InputError


def offloaded_softmax(logits: Tensor, config: Config, backend: Backend) -> Tensor:
    """The backend's probabilities for ``logits``, with their type and on their device."""
    probs: Tensor = _Offload.apply(logits, config, backend)  # type: ignore[no-untyped-call]
    return probs


class _Offload(torch.autograd.Function):
    """Keeps the result in the graph, so that training fails instead of skipping attention."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, config: Config, backend: Backend) -> Tensor:
        probs = backend.run(logits.detach().to("cpu", torch.float32).numpy(), config)
        return torch.from_numpy(probs).to(logits)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise InputError('this backend has no gradients: train with enable(..., backend="torch")')
