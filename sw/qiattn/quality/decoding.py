"""Attention that gives, in one pass through a model, what decoding with the search would."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch.nn.functional import pad

from qiattn.search import Search
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.fused import can_fuse
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.searching import as_if_decoded, why_not_searched
from qiattn.torch.huggingface.layers import QiAttention
from qiattn.torch.kernels.inputs import WIDTH_STEP


class Decoding:
    """An attention for ``replaced``: ``prompt`` tokens are prefilled, and the others decoded.

    Attributes:
        counts: for each layer, ``[2, key/value heads]``: the tokens fetched, and the tokens seen.
    """

    def __init__(self, exact: QiAttention, search: Search, prompt: int) -> None:
        self._exact, self._search, self._prompt, self._has_warned = exact, search, prompt, False
        self.counts: dict[str, Any] = defaultdict(int)

    def __call__(self, name: str, call: Call) -> Attended:
        # The cache pads heads of any width with zeros, but the prefill's kernel does not.
        query, key, value = (pad(each, (0, -each.shape[3] % WIDTH_STEP)) for each in call[:3])
        padded = call._replace(query=query, key=key, value=value)
        if reason := _why_read_whole(padded):
            return self._read_whole(name, call, reason)
        heads = self._exact.heads(name, call)
        output, fetched, seen = as_if_decoded(padded, heads, self._search, self._prompt)
        self.counts[name] += torch.stack([fetched, seen]).cpu().double()
        return Attended(output[..., : call.value.shape[3]])

    def _read_whole(self, name: str, call: Call, reason: str) -> Attended:
        if not self._has_warned:
            self._has_warned = True
            message = f"{name} reads its whole cache, exactly: the search cannot serve {reason}"
            warnings.warn(message, stacklevel=2)
        batch, groups, tokens, _ = call.key.shape
        seen = torch.arange(self._prompt + 1, tokens + 1).clamp(max=call.mask.window or tokens)
        self.counts[name] += (batch * seen.sum()).double().expand(2, groups)
        return self._exact(name, call)


def _why_read_whole(call: Call) -> str | None:
    """What would keep this layer's decode steps from searching, or None."""
    pages = Pages()
    pages.append(call.key[:, :, :1], call.value[:, :, :1])
    # A decode step needs no causal mask or window: its cache holds only the tokens that it sees.
    step = call._replace(mask=call.mask._replace(causal_offset=None, window=None))
    if reason := why_not_searched(step, pages):
        return reason
    if call.mask.causal_offset != 0 or not can_fuse(call):
        return "attention that is not causal, or that has no fused kernel"
    return None
