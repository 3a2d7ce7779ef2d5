"""Sends a tensor of logits through a backend."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.logits import MASK_GAP

# On the CPU, blocks of this many logits keep the conversion's temporary in the cache.
_BLOCK_LOGITS = 1 << 18
_LARGEST_MASK = float(np.nextafter(np.float32(-MASK_GAP), np.float32(-np.inf)))


def offloaded_softmax(
    logits: Tensor, config: Config | tuple[Config, ...], backend: Backend
) -> Tensor:
    """The backend's probabilities for ``logits``, with their type and on their device.

    A tuple has a config for each head of ``[..., heads, queries, keys]``.
    """
    probs: Tensor = _Offload.apply(logits, config, backend)  # type: ignore[no-untyped-call]
    return probs


def to_binary16(logits: Tensor) -> Tensor:
    """The bits that :func:`qiattn.logits.to_binary16` gives for float32, on the tensor's device.

    NaN and +inf stay as they are, for the backend to name.
    """
    if not logits.ndim or not logits.numel():
        return logits.half()  # the backend says what is wrong
    rows = logits.reshape(-1, logits.shape[-1])
    half = torch.empty(rows.shape, dtype=torch.float16, device=rows.device)
    block_rows = max(1, _BLOCK_LOGITS // rows.shape[1]) if rows.is_cpu else len(rows)
    for start in range(0, len(rows), block_rows):
        wide = rows[start : start + block_rows].float()
        wide = wide - wide.amax(dim=1, keepdim=True).nan_to_num_(0, 0, 0)
        half[start : start + block_rows] = torch.threshold_(wide, _LARGEST_MASK, -torch.inf)
    return half.view(logits.shape)


class _Offload(torch.autograd.Function):
    """Keeps the result in the graph, so that training fails instead of skipping attention."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, config: Config | tuple[Config, ...], backend: Backend
    ) -> Tensor:
        probs = backend.run(to_binary16(logits.detach()).cpu().numpy(), config)
        return torch.from_numpy(probs).to(logits.device).to(logits.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise InputError('this backend has no gradients: train with enable(..., backend="torch")')
