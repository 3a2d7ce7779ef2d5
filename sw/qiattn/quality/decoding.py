"""Attention that gives, in one pass through a model, what decoding with the search would."""

from collections import defaultdict
from typing import Any

import torch

from qiattn.search import Search
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.searching import as_if_decoded, why_not_searched
from qiattn.torch.huggingface.layers import QiAttention


class Decoding:
    """An attention for ``replaced``: ``prompt`` tokens are prefilled, and the others decoded.

    Attributes:
        counts: for each layer, ``[2, key/value heads]``: the tokens fetched, and the tokens seen.
    """

    def __init__(self, exact: QiAttention, search: Search, prompt: int) -> None:
        self._exact, self._search, self._prompt = exact, search, prompt
        self.counts: dict[str, Any] = defaultdict(int)

    def __call__(self, name: str, call: Call) -> Attended:
        if reason := _why_read_whole(call):
            return self._read_whole(name, call, reason)
        heads = self._exact.heads(name, call)
        output, fetched, seen = as_if_decoded(call, heads, self._search, self._prompt)
        self.counts[name] += torch.stack([fetched, seen]).cpu().double()
        return Attended(output)

    def _read_whole(self, name: str, call: Call, reason: str) -> Attended:
        self._exact.say_once(name, reason)
        batch, groups, tokens, _ = call.key.shape
        seen = torch.arange(self._prompt + 1, tokens + 1).clamp(max=call.mask.window or tokens)
        self.counts[name] += (batch * seen.sum()).double().expand(2, groups)
        return self._exact(name, call)


def _why_read_whole(call: Call) -> str | None:
    """What would keep this layer's decode steps from searching, or None."""
    pages = Pages()
    pages.append(call.key[:, :, :1], call.value[:, :, :1])
    # A decode step needs no causal mask or window: its cache holds only the tokens that it sees.
    step = call._replace(mask=call.mask._replace(causal_offset=None, window=None, padding=None))
    if reason := why_not_searched(step, pages):
        return reason
    if call.mask.causal_offset != 0 or call.mask.padding is not None:
        return "attention that is not causal"
    return None
