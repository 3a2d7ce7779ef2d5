"""What a layer asks of attention, and what it gets."""

from typing import NamedTuple

from torch import Tensor

from qiattn.torch.attention.mask import Mask


class Call(NamedTuple):
    """One layer's attention. Consecutive query heads share a key/value head.

    Attributes:
        query: ``[..., heads, queries, width]``.
        key: ``[..., key/value heads, keys, width]``.
        value: ``[..., key/value heads, keys, value width]``.
        mask: which keys each query sees.
        scale: a logit is this times the product of a query and a key.
        softcap: if given, a logit ``x`` becomes ``softcap * tanh(x / softcap)``.
        biases: additive masks and position biases, each of which broadcasts to the logits.
        dropout: the share of the weights that are dropped.
        with_weights: whether the ``[..., heads, queries, keys]`` weights are wanted too.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Mask
    scale: float
    softcap: float | None = None
    biases: tuple[Tensor, ...] = ()
    dropout: float = 0.0
    with_weights: bool = False


class Attended(NamedTuple):
    """The ``[..., heads, queries, value width]`` output, and the weights if they were wanted."""

    output: Tensor
    weights: Tensor | None = None
