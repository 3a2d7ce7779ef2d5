"""Attention that gives, in one pass through a model, what decoding with the search would."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.seam import attend
from qiattn.torch.attention.searching import why_not_searched
from qiattn.torch.huggingface.layers import QiAttention


class Decoding:
    """An attention for ``replaced``: ``prompt`` tokens are prefilled, and the others decoded.

    Attributes:
        counts: for each layer, ``[2, key/value heads]``: the tokens fetched, and the tokens seen.
    """

    def __init__(self, attention: QiAttention, prompt: int) -> None:
        self._attention, self._prompt = attention, prompt
        self.counts: dict[str, Any] = defaultdict(int)

    def __call__(self, name: str, call: Call) -> Attended:
        if reason := self._why_read_whole(call):
            return self._read_whole(name, call, reason)
        return Attended(self._decoded(name, call))

    def _decoded(self, name: str, call: Call) -> Tensor:
        """Each step's query is known already, so a layer can run all of its steps in a row."""
        attention, prompt, outputs = self._attention, self._prompt, []
        heads, pages = attention.heads(name, call), attention.placed(Pages(call.mask.window))
        if prompt:
            outputs.append(attend(call._replace(query=call.query[:, :, :prompt]), heads).output)
            pages.append(call.key[:, :, :prompt], call.value[:, :, :prompt])
        fetched, seen = call.key.new_zeros(call.key.shape[1], dtype=torch.int64), 0
        for at in range(prompt, call.query.shape[2]):
            query, key, value = (each[:, :, at : at + 1] for each in call[:3])
            pages.append(key, value)
            step = _as_step(call)._replace(query=query)
            output, counts = attention.step(name, step, pages, heads, counted=True)
            outputs.append(output)
            fetched += counts.sum((0, 1)).to(fetched.device)
            seen += len(query) * (at + 1 - pages.first_seen(at))
        self.counts[name] += torch.stack([fetched, torch.full_like(fetched, seen)]).cpu().double()
        return torch.cat(outputs, 2)

    def _read_whole(self, name: str, call: Call, reason: str) -> Attended:
        self._attention.say_once(name, reason)
        batch, groups, tokens, _ = call.key.shape
        seen = torch.arange(self._prompt + 1, tokens + 1).clamp(max=call.mask.window or tokens)
        self.counts[name] += (batch * seen.sum()).double().expand(2, groups)
        return self._attention(name, call)

    def _why_read_whole(self, call: Call) -> str | None:
        """What would keep this layer's decode steps from searching, or None."""
        pages = self._attention.placed(Pages())
        pages.append(call.key[:, :, :1], call.value[:, :, :1])
        if reason := why_not_searched(_as_step(call), pages):
            return reason
        if call.mask.causal_offset != 0 or call.mask.padding is not None:
            return "attention that is not causal"
        return None


def _as_step(call: Call) -> Call:
    """A decode step needs no causal mask or window: its cache holds only what it sees."""
    return call._replace(mask=call.mask._replace(causal_offset=None, window=None, padding=None))
