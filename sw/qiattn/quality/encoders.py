"""A text encoder's outputs under QI-Attn beside the unmodified model's, on the same passages."""

from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import normalize

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.plan import Plan
from qiattn.quality.evaluate import Progress
from qiattn.quality.loss_scale import not_finite
from qiattn.quality.windows import batches
from qiattn.torch.huggingface.layers import QiAttention
from qiattn.torch.huggingface.switch import replaced

# So many passages look for their neighbours at once, so that memory grows only with their number.
_BLOCK = 256


@attrs.frozen(kw_only=True)
class Likeness:
    """How alike the two runs are. A passage's embedding is the mean of its tokens' last states.

    Attributes:
        cosine, least_cosine: between a passage's two embeddings: the mean, and the least.
        same_neighbour: the share of passages whose nearest other passage is the same in both.
        state_error: the size of the difference in the tokens' states, over their own size.
    """

    passages: int
    cosine: float
    least_cosine: float
    same_neighbour: float
    state_error: float


@torch.no_grad()
def compare(
    model: Any,
    passages: Tensor,
    config: Config | Plan,
    backend: Backend | None = None,
    progress: Progress = int,
) -> Likeness:
    """``passages`` is ``[passages, tokens]`` ids."""
    attention, means, squares = QiAttention(model, config, backend), [], []
    for batch in batches(passages.to(model.device)):
        plain = model(batch).last_hidden_state.float()
        with replaced(model, attention):
            tried = model(batch).last_hidden_state.float()
        means.append(torch.stack([plain.mean(1), tried.mean(1)]))
        squares.append(torch.stack([(tried - plain).square().sum(), plain.square().sum()]))
        progress(len(batch))
    embeddings = normalize(torch.cat(means, 1), dim=-1).cpu()
    if not embeddings.isfinite().all():
        raise not_finite("states", model.dtype)
    cosines, (error, size) = embeddings.prod(0).sum(-1), torch.stack(squares).sum(0).tolist()
    before, after = map(_nearest, embeddings)
    return Likeness(
        passages=len(passages),
        cosine=cosines.mean().item(),
        least_cosine=cosines.min().item(),
        same_neighbour=(before == after).double().mean().item(),
        state_error=(error / size) ** 0.5,
    )


def _nearest(embeddings: Tensor) -> Tensor:
    found = []
    for start in range(0, len(embeddings), _BLOCK):
        cosines = embeddings[start : start + _BLOCK] @ embeddings.T
        cosines.diagonal(start).fill_(-2)  # itself
        found.append(cosines.argmax(1))
    return torch.cat(found)
