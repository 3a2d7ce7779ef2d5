"""A stand-in for torch's ``scaled_dot_product_attention``."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.mask import Mask
from qiattn.torch.attention.seam import attend
from qiattn.torch.kernels.heads import Heads


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    config: Config | Sequence[Config] = Config(),
    backend: Backend | None = None,
) -> Tensor:
    """Stands in for torch's function of this name, with QI-Attn for its softmax.

    ``config`` may be one for each head. ``backend`` is an open one; with none, tensors stay put.
    """
    if backend is not None and not isinstance(backend, Backend):
        raise InputError(f"backend must come from qiattn.open_backend, not be {backend!r}")
    axes = max(query.ndim, key.ndim, value.ndim)
    query, key, value = _with_batch_and_heads(query, key, value, enable_gqa)
    keys = key.shape[-2]
    mask, biases = _described(attn_mask, query, keys)
    if is_causal:  # torch lines the first query up with the first key
        mask = mask._replace(causal_offset=min(mask.causal_offset or 0, 0))
    heads = Heads.of(config, query.shape)
    if keys:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        call = Call(query, key, value, mask, scale, None, biases, dropout_p)
        output = attend(call, heads, backend).output
    else:
        output = value.new_zeros(*query.shape[:-1], value.shape[-1])
    return output if axes >= 4 else output.reshape(output.shape[-axes:])


def _with_batch_and_heads(
    query: Tensor, key: Tensor, value: Tensor, may_share: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Check the shapes, and give all three the same batch axes and at least four axes in all."""
    given = query, key, value

    def refusal(rule: str) -> InputError:
        shapes = ", ".join(str(tuple(each.shape)) for each in given)
        return InputError(f"{rule}: the query, key and value are {shapes}")

    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise refusal("the shapes must be [..., L, E], [..., S, E] and [..., S, Ev]")
    if not (query.is_floating_point() and key.is_floating_point() and value.is_floating_point()):
        raise InputError(f"attention needs floating point, not {[each.dtype for each in given]}")
    query, key, value = (t if t.ndim >= 4 else t[(None,) * (4 - t.ndim)] for t in given)
    heads = max(query.shape[-3], key.shape[-3], value.shape[-3])
    for each, shares in ((query, False), (key, may_share), (value, may_share)):
        if each.shape[-3] not in (1, heads) and not (shares and heads % each.shape[-3] == 0):
            raise refusal("the heads must match, or divide with enable_gqa=True")
    if query.shape[-3] != heads:
        query = query.expand(*query.shape[:-3], heads, -1, -1)
    batches = [each.shape[:-3] for each in (query, key, value)]
    if batches[0] == batches[1] == batches[2]:
        return query, key, value
    try:
        batch = torch.broadcast_shapes(*batches)
    except RuntimeError as error:
        raise refusal("the batch axes must match, or be 1") from error
    query, key, value = (each.expand(*batch, -1, -1, -1) for each in (query, key, value))
    return query, key, value


def _described(mask: Any, query: Tensor, keys: int) -> tuple[Mask, tuple[Tensor, ...]]:
    """``attn_mask`` as a description, or as a bias."""
    if mask is None:
        return Mask(), ()
    wanted = (*query.shape[:-1], keys)
    # torch's causal masks are tensors with no content. Their module is slow to import, and
    # whoever has one has imported it.
    biases = sys.modules.get("torch.nn.attention.bias") if type(mask) is not Tensor else None
    if biases and isinstance(mask, biases.CausalBias):
        is_lower_right = mask.variant == biases.CausalVariant.LOWER_RIGHT
        _check_fits((mask.seq_len_q, mask.seq_len_kv), wanted)
        return Mask(causal_offset=keys - wanted[-2] if is_lower_right else 0), ()
    _check_fits(mask.shape, wanted)
    mask = mask[(None,) * (query.ndim - mask.ndim)]
    if mask.dtype == torch.bool:
        return Mask.of(mask, query, keys), ()
    if not mask.is_floating_point():
        raise InputError(f"attn_mask must be boolean or floating point, not {mask.dtype}")
    return Mask(), (mask,)


def _check_fits(shape: Sequence[int], wanted: Sequence[int]) -> None:
    pairs = zip(shape[::-1], wanted[::-1], strict=False)
    if len(shape) > len(wanted) or any(size not in (1, full) for size, full in pairs):
        raise InputError(f"a mask of {tuple(shape)} does not fit logits of {tuple(wanted)}")
