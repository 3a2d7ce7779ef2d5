"""The operator on tensors: a fused kernel on the CPU, and torch's own operations elsewhere."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from qiattn.config import Config, head_configs
from qiattn.errors import InputError
from qiattn.logits import MASK_GAP
from qiattn.settings import stop_rule
from qiattn.torch import fused
from qiattn.torch.closed_form import Head, blend, walk

_WEIGHT = Head._fields.index("weight")


def qi_softmax(logits: Tensor, config: Config | Sequence[Config] = Config()) -> Tensor:
    """Apply the operator over the last axis, keeping the shape, type and device.

    ``config`` may be one for each head of ``[..., heads, queries, keys]`` logits.

    Masked positions give exactly 0, and so does a row that is all -inf. A row with a NaN or +inf
    gives NaN, as in ``torch.softmax``. Gradients treat the marked set and the number of steps as
    constants, which they are almost everywhere.
    """
    return _apply(logits, config, None, False)[0]


def qi_softmax_with_steps(
    logits: Tensor, config: Config | Sequence[Config]
) -> tuple[Tensor, Tensor]:
    """Like :func:`qi_softmax`, with the signed number of steps applied to each row."""
    probs, steps = _apply(logits, config, None, True)
    assert steps is not None
    return probs, steps.detach().to(torch.int8)


def qi_softmax_with_weights(logits: Tensor, configs: Sequence[Config], weights: Tensor) -> Tensor:
    """Like :func:`qi_softmax`, with a differentiable weight in place of each head's own."""
    return _apply(logits, configs, weights, False)[0]


def _apply(
    logits: Tensor, config: Config | Sequence[Config], weights: Tensor | None, with_steps: bool
) -> tuple[Tensor, Tensor | None]:
    _check_tensor(logits)
    configs = (config,) if type(config) is Config else head_configs(config, logits.shape)
    if not fused.takes(logits):
        return _composed(logits, configs, weights)
    table = _table(configs)
    if weights is not None:
        table = table.copy()
        table[:, _WEIGHT] = weights.tolist()
    is_narrow = logits.dtype != torch.float32
    wide = (logits.float() if is_narrow else logits).contiguous()
    steps = wide.new_empty(wide.shape[:-1]) if with_steps else None
    if wide.requires_grad or weights is not None:
        probs = fused.Differentiable.apply(  # type: ignore[no-untyped-call]
            wide, weights, table, steps, lambda x, w: _composed(x, configs, w)[0]
        )
    else:
        probs = fused.forward(wide, table, steps)
    return probs.to(logits.dtype) if is_narrow else probs, steps


def _composed(
    logits: Tensor, configs: tuple[Config, ...], weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """No value is read back, so a GPU's queue never drains."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    heads = [_head(config) for config in configs]
    columns = torch.tensor(heads, dtype=wide.dtype, device="cpu").T
    columns = columns.to(wide.device, non_blocking=True)
    head = Head(*(columns[..., None, None] if len(heads) > 1 else columns[:, 0]))
    if weights is not None:
        head = head._replace(weight=weights[:, None, None])

    # The output does not depend on the offset, so neither does its gradient.
    peak = wide.detach().amax(-1, keepdim=True)
    shifted = wide - peak.masked_fill(peak.isneginf(), 0)
    masked = shifted < -MASK_GAP
    u = torch.exp(shifted.masked_fill(masked, -torch.inf) / 2)

    def row_sum(values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True, dtype=wide.dtype)

    squares, n = u * u, row_sum(~masked)
    z = row_sum(squares).masked_fill(n == 0, 1)
    marked = (squares >= head.threshold * (head.relative + (1 - head.relative) * z)) & ~masked
    sums = n.clamp(min=1), row_sum(marked), z, row_sum(u * marked), row_sum(u * ~marked)
    c_marked, c_rest, steps = walk(sums, head, max(each.steps for each in heads), False)
    shift, floor = blend(torch.where(marked, c_marked, c_rest).masked_fill(masked, 0), head.weight)
    return (((u + shift) ** 2 + floor) / z).to(logits.dtype), steps.squeeze(-1)


def _head(config: Config) -> Head:
    steps = config.signed_steps if config.weight else 0
    return Head(
        steps=abs(steps),
        direction=-1 if steps < 0 else 1,
        rule=int(stop_rule(config)),
        relative=int(config.oracle == "relative"),
        threshold=float(config.threshold),
        weight=float(config.weight),
        budget=float(config.budget),
    )


@lru_cache(maxsize=1024)
def _table(configs: tuple[Config, ...]) -> np.ndarray:
    return np.array([_head(config) for config in configs], np.float64)


def _check_tensor(logits: object) -> None:
    if not isinstance(logits, Tensor):
        raise InputError(f"logits must be a torch.Tensor, not {type(logits).__name__}")
    if not logits.is_floating_point():
        raise InputError(f"logits must be floating point, not {logits.dtype}")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise InputError(f"logits have an empty last axis: their shape is {tuple(logits.shape)}")
