"""Runs the CPU's kernels on tensors, with torch's thread count and its autograd."""

import threading
from collections.abc import Callable
from itertools import compress
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from qiattn.progress import notice
from qiattn.torch import closed_form

# Below this many logits, waking a second thread takes longer than it saves.
_LEAST_PER_THREAD = 8192
# From this many, an output is fresh pages each time, and faulting them in takes longer than the
# arithmetic. numpy asks for huge ones.
_LEAST_FRESH = 1 << 23
# One of Numba's thread pools aborts the process if two callers use it at once.
_pool = threading.Lock()
# For one thread, and for several.
_FORWARD = closed_form.forward, closed_form.forward_in_parts
_BACKWARD = closed_form.backward, closed_form.backward_in_parts


def takes(logits: Tensor) -> bool:
    """Whether the kernels may have it: tracers and transforms see only torch's own operations."""
    return (
        not torch.compiler.is_compiling()
        and logits.is_cpu
        and logits.dtype != torch.float64
        and type(logits) is Tensor
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def forward(logits: Tensor, table: np.ndarray, steps: Tensor | None = None) -> Tensor:
    """The probabilities of contiguous float32 logits. Each row's steps go to ``steps``."""
    probs = _room_for(logits)
    _launch(_FORWARD, logits, table, probs.data_ptr(), 0 if steps is None else steps.data_ptr())
    return probs


class Differentiable(torch.autograd.Function):
    """:func:`forward`, with gradients for the logits and for ``weights``, one for each head."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        weights: Tensor | None,
        table: np.ndarray,
        steps: Tensor | None,
        composed: Callable[[Tensor, Tensor | None], Tensor],
    ) -> Tensor:
        ctx.table, ctx.composed = table, composed
        ctx.save_for_backward(logits, weights)
        return forward(logits, table, steps)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        logits, weights = inputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative, which only torch's operations give
            is_needed = ctx.needs_input_grad
            wanted = list(compress(inputs, is_needed))
            probs = ctx.composed(logits, weights)
            found = iter(torch.autograd.grad(probs, wanted, gradients, create_graph=True))
            return tuple(next(found) if needed else None for needed in is_needed)
        of_logits = _room_for(logits).copy_(gradients[0])
        by_row = logits.new_empty(logits.shape[:-1])
        _launch(_BACKWARD, logits, ctx.table, of_logits.data_ptr(), by_row.data_ptr())
        of_weights = None
        if ctx.needs_input_grad[1]:
            of_weights = by_row.reshape(-1, len(ctx.table), logits.shape[-2]).sum((0, 2))
        return of_logits, of_weights, None, None, None


def _room_for(logits: Tensor) -> Tensor:
    if logits.numel() < _LEAST_FRESH:
        return torch.empty_like(logits)
    return torch.from_numpy(np.empty(logits.shape, np.float32))


def _launch(kernels: Any, logits: Tensor, table: np.ndarray, out: int, by_row: int) -> None:
    size, width = logits.numel(), logits.shape[-1]
    rows, head_rows = size // width, logits.shape[-2] if len(table) > 1 else 1
    arguments = rows, width, head_rows, table, logits.data_ptr(), out, by_row
    if (
        size >= 2 * _LEAST_PER_THREAD
        and (threads := torch.get_num_threads()) > 1
        and _pool.acquire(blocking=False)
    ):
        try:
            parts = min(size // _LEAST_PER_THREAD, threads, rows, numba.config.NUMBA_NUM_THREADS)
            _call(kernels[1], parts, arguments)
        finally:
            _pool.release()
            # Numba sets OpenMP's thread count when its pool starts, and torch may share that.
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
    else:
        _call(kernels[0], 0, arguments)


def _call(kernel: Any, first: int, others: tuple[Any, ...]) -> None:
    if kernel.overloads:
        kernel(first, *others)
    else:
        with notice("Preparing the CPU kernel: a few seconds, the first time"):
            kernel(first, *others)
