"""The one way in to attention. It picks an implementation for each call."""

from functools import partial

import torch

from qiattn.backends import Backend
from qiattn.torch.attention.blocks import OFFLOAD_BLOCK, Softmax, in_blocks
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.fused import can_fuse, fused
from qiattn.torch.attention.offload import offloaded_softmax
from qiattn.torch.attention.softmax import probabilities
from qiattn.torch.kernels.heads import Heads


def attend(call: Call, heads: Heads, backend: Backend | None = None) -> Attended:
    """QI-Attn, with the operator on a backend or else where the tensors are."""
    device = call.query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        # As for torch's own attention, autocast narrows the inputs but not the sums inside.
        narrow = torch.get_autocast_dtype(device)
        query, key, value = (t if t.dtype == torch.float64 else t.to(narrow) for t in call[:3])
        with torch.autocast(device, enabled=False):
            return attend(call._replace(query=query, key=key, value=value), heads, backend)
    if backend is None and can_fuse(call):
        return Attended(fused(call, heads))
    block_logits = OFFLOAD_BLOCK if backend and call.query.is_cpu else None
    return in_blocks(call, softmax_on(backend, heads), block_logits)


def softmax_on(backend: Backend | None, heads: Heads) -> Softmax:
    """The operator alone, on a backend or else where the logits are."""
    if backend is None:
        return partial(probabilities, heads=heads)
    return partial(offloaded_softmax, config=heads.config, backend=backend)
