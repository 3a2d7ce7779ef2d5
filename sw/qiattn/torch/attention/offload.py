"""Sends a tensor of logits through a backend."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.logits import MASK_GAP, row_blocks
from qiattn.torch.attention.gradients import without_gradient

# On the CPU, blocks of this many logits keep the conversion's temporary in the cache.
_BLOCK_LOGITS = 1 << 18
_NO_GRADIENTS = 'this backend has no gradients: train with enable(..., backend="torch")'
_LARGEST_MASK = float(np.nextafter(np.float32(-MASK_GAP), np.float32(-np.inf)))


def offloaded_softmax(
    logits: Tensor, config: Config | Sequence[Config], backend: Backend
) -> Tensor:
    """The backend's probabilities for ``logits``, with their type and on their device.

    A sequence has a config for each head of ``[..., heads, queries, keys]``.
    """
    probs = _through(logits.detach(), config, backend)
    return without_gradient(probs, _NO_GRADIENTS, logits) if logits.requires_grad else probs


def to_binary16(logits: Tensor) -> Tensor:
    """The bits that :func:`qiattn.logits.to_binary16` gives for float32, on the tensor's device.

    NaN and +inf stay as they are, for the backend to name.
    """
    if not logits.ndim or not logits.numel():
        return logits.half()  # the backend says what is wrong
    if not logits.is_cpu or logits.numel() <= _BLOCK_LOGITS:
        return _centred(logits).half()
    rows = logits.reshape(-1, logits.shape[-1])
    half = torch.empty_like(rows, dtype=torch.float16, memory_format=torch.contiguous_format)
    for block in row_blocks(rows.shape, _BLOCK_LOGITS):
        half[block] = _centred(rows[block])
    return half.view(logits.shape)


def _centred(logits: Tensor) -> Tensor:
    wide = logits.float()
    wide = wide - wide.amax(dim=-1, keepdim=True).nan_to_num_(0, 0, 0).add_(0)  # -0 becomes +0
    return torch.threshold_(wide, _LARGEST_MASK, -torch.inf)


def _through(logits: Tensor, config: Config | Sequence[Config], backend: Backend) -> Tensor:
    half = to_binary16(logits)
    if half.is_cuda:
        return _through_pinned_memory(half, config, backend).to(logits.dtype)
    probs = backend.run(half.numpy(force=True), config)
    return torch.from_numpy(probs).to(logits.device).to(logits.dtype)


def _through_pinned_memory(
    half: Tensor, config: Config | Sequence[Config], backend: Backend
) -> Tensor:
    """One copy from the GPU and one back, through page-locked buffers that it reaches directly.

    Each call takes its own buffers, so threads share none. That is cheap, because torch caches
    pinned memory. It does not hand a buffer out again until a copy from it has finished.
    """
    logits = torch.empty(half.shape, dtype=half.dtype, device="cpu", pin_memory=True)
    logits.copy_(half)  # this waits for the GPU, as it must: the backend reads the buffer next
    probs = torch.from_numpy(backend.run(logits.numpy(), config))
    return probs.pin_memory().to(half.device, non_blocking=True)
