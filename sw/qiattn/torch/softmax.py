"""The operator on tensors, in the closed form of docs/operator.md, whose letters it uses."""

from typing import NamedTuple

import torch
from torch import Tensor

from qiattn.config import Config, check_config
from qiattn.errors import InputError
from qiattn.logits import MASK_GAP


def qi_softmax(logits: Tensor, config: Config = Config()) -> Tensor:
    """Apply the operator over the last axis, keeping the shape, type and device.

    Masked positions give exactly 0, and so does a row that is all -inf. A row with a NaN or +inf
    gives NaN, as in ``torch.softmax``. Gradients treat the marked set and the number of steps as
    constants, which they are almost everywhere.
    """
    return qi_softmax_with_steps(logits, config)[0]


def qi_softmax_with_steps(logits: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Like :func:`qi_softmax`, with the signed number of steps applied to each row."""
    check_config(config)
    _check_tensor(logits)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # The output does not depend on the offset, so neither does its gradient.
    peak = wide.detach().amax(-1, keepdim=True)
    shifted = wide - peak.masked_fill(peak.isneginf(), 0)
    masked = shifted < -MASK_GAP
    u = torch.exp(shifted.masked_fill(masked, -torch.inf) / 2)

    squares = u * u
    n = _row_sum(~masked)
    z = _row_sum(squares).masked_fill(n == 0, 1)
    cutoff = config.threshold * z if config.oracle == "absolute" else config.threshold
    marked = (squares >= cutoff) & ~masked
    sums = _Sums(
        n=n.clamp(min=1),
        k=_row_sum(marked),
        z=z,
        marked=_row_sum(u * marked),
        rest=_row_sum(u * ~marked),
    )
    shift_marked, shift_rest, steps = _recurrence(sums, config)

    c = torch.where(marked, shift_marked, shift_rest).masked_fill(masked, 0)
    weight = config.weight
    # As a sum of squares, rounding cannot make a probability negative.
    probs = ((u + weight * c) ** 2 + weight * (1 - weight) * c**2) / z
    return probs.to(logits.dtype), steps.squeeze(-1)


class _Sums(NamedTuple):
    """All that the steps need to know of a row."""

    n: Tensor
    k: Tensor
    z: Tensor
    marked: Tensor
    rest: Tensor


def _recurrence(sums: _Sums, config: Config) -> tuple[Tensor, Tensor, Tensor]:
    """What the steps add to each marked amplitude and to each other one, and how many ran.

    Rows that stop early are frozen instead of leaving the loop, so that nothing waits on a GPU.
    """
    n, k = sums.n, sums.k
    count = config.signed_steps if config.weight > 0 else 0
    direction = -1 if count < 0 else 1
    stride = 2 if config.order == "guarded" else 1
    adaptive = config.order in ("optimal", "guarded")
    # With every position marked a pair of steps changes nothing; rounding must not call it a rise.
    going = (k > 0) & (k < n) if adaptive else k > 0

    marked, rest = direction * sums.marked, sums.rest
    a = b = shift_marked = shift_rest = torch.zeros_like(marked)
    steps = torch.zeros_like(k)
    for taken in range(stride, abs(count) + 1, stride):
        before = marked
        for _ in range(stride):
            twice_mean = 2 * (rest - marked) / n
            marked, rest = marked + k * twice_mean, (n - k) * twice_mean - rest
            a, b = twice_mean + a, twice_mean - b
        if adaptive:
            going = going & (marked > before)
        if config.order == "guarded":
            moved = config.weight * a * (2 * sums.marked + k * a) / sums.z
            going = going & (moved <= config.budget)
        shift_marked = torch.where(going, direction * a, shift_marked)
        shift_rest = torch.where(going, -b if taken % 2 else b, shift_rest)
        steps = steps.masked_fill(going, direction * taken)
    return shift_marked, shift_rest, steps


def _row_sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _check_tensor(logits: object) -> None:
    if not isinstance(logits, Tensor):
        raise InputError(f"logits must be a torch.Tensor, not {type(logits).__name__}")
    if not logits.is_floating_point():
        raise InputError(f"logits must be floating point, not {logits.dtype}")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise InputError(f"logits have an empty last axis: their shape is {tuple(logits.shape)}")
