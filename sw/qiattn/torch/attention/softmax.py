"""The operator on a tensor of logits: a fused kernel if there is one, or torch's own operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.torch.kernels import composed, devices, operators
from qiattn.torch.kernels.heads import WEIGHT_COLUMN, Heads


def qi_softmax(logits: Tensor, config: Config | Sequence[Config] = Config()) -> Tensor:
    """Apply the operator over the last axis, keeping the shape, type and device.

    ``config`` may be one for each head of ``[..., heads, queries, keys]`` logits.

    Masked positions give exactly 0, and so does a row that is all -inf. A row with a NaN or +inf
    gives NaN, as in ``torch.softmax``. Gradients treat the marked set and the number of steps as
    constants, which they are almost everywhere.
    """
    return probabilities(logits, _checked_heads(logits, config))


def qi_softmax_with_steps(
    logits: Tensor, config: Config | Sequence[Config]
) -> tuple[Tensor, Tensor]:
    """Like :func:`qi_softmax`, with the signed number of steps applied to each row."""
    probs, steps = _with_steps(logits, _checked_heads(logits, config))
    return probs, steps.to(torch.int8)


def qi_softmax_with_weights(logits: Tensor, configs: Sequence[Config], weights: Tensor) -> Tensor:
    """Like :func:`qi_softmax`, with a differentiable weight in place of each head's own."""
    return _with_steps(logits, _checked_heads(logits, configs), weights)[0]


def probabilities(logits: Tensor, heads: Heads) -> Tensor:
    """:func:`qi_softmax`, for arguments that are known to be good."""
    if not logits.requires_grad and devices.is_unobserved(logits) and devices.has_kernels(logits):
        probs: Tensor = devices.kernels_for(logits).softmax(logits, heads.table(logits.device))
        return probs
    return _with_steps(logits, heads)[0]


def _with_steps(
    logits: Tensor, heads: Heads, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    table = heads.table(logits.device, torch.promote_types(logits.dtype, torch.float32))
    if weights is not None:
        table = table.clone()
        table[:, WEIGHT_COLUMN] = weights
    softmax = operators.softmax if devices.has_kernels(logits) else composed.softmax
    return softmax(logits, table, heads.most_steps)


def _checked_heads(logits: object, config: Config | Sequence[Config]) -> Heads:
    if not isinstance(logits, Tensor):
        raise InputError(f"logits must be a torch.Tensor, not {type(logits).__name__}")
    if not logits.is_floating_point():
        raise InputError(f"logits must be floating point, not {logits.dtype}")
    shape = logits.shape
    if not shape or shape[-1] == 0:
        raise InputError(f"logits have an empty last axis: their shape is {tuple(shape)}")
    return Heads.of(config, shape)
