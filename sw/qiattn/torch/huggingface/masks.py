"""transformers' masks as descriptions, so that kernels can take them and memory grows linearly.

transformers says which keys a query sees by a function of their indices, which it builds from a few
known pieces. Those pieces are recognised here. A function with any other is simply evaluated.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from qiattn.torch.attention.mask import Mask
from qiattn.torch.huggingface.lazy import LazyTensor
from qiattn.torch.kernels.devices import is_jit_tracing, is_recording

# A smaller mask that has no description is made whole, once for all layers.
_LARGEST_WHOLE = 1 << 24


class DescribedMask(LazyTensor):
    """A boolean mask that holds only its description, until a model does something with it."""

    description: Mask


def described_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, **others: Any
) -> Tensor | None:
    """Stands in for transformers' ``sdpa_mask``. None means that every key is seen."""
    from transformers.masking_utils import sdpa_mask

    # SDPA takes None to mean causal, which is the same thing only for one query.
    others["allow_is_causal_skip"] = q_length == 1 and others.get("allow_is_causal_skip", True)
    if any(
        isinstance(t, Tensor) and not t.is_cpu for t in (others.get("attention_mask"), q_offset)
    ):
        # Finding that the mask can be left out would wait for the device.
        others["allow_is_causal_skip"] = others["allow_is_bidirectional_skip"] = False
    if q_length == 1 or is_jit_tracing():
        return sdpa_mask(batch_size, q_length, kv_length, q_offset, **others)

    description = _describe(q_length, kv_length, q_offset, **others)
    is_empty = description is not None and all(field is None for field in description)
    if is_empty and others.get("allow_is_bidirectional_skip"):
        return None
    others["allow_is_bidirectional_skip"] = False
    # A static cache's offset is a tensor, which moves on as the layers run.
    offset: Any = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset

    def rows(part: slice) -> Tensor:
        first, stop, _ = part.indices(q_length)
        made = sdpa_mask(batch_size, stop - first, kv_length, offset + first, **others)
        assert made is not None
        return made

    if description is None and batch_size * q_length * kv_length <= _LARGEST_WHOLE:
        return rows(slice(None))
    one = torch.ones((), dtype=torch.bool, device=others.get("device"))
    mask = one.expand(batch_size, 1, q_length, kv_length).as_subclass(DescribedMask)
    mask.description, mask.make = description or Mask(rows=rows), lambda: rows(slice(None))
    mask.whole = None  # the compiler cannot read the class's default
    return mask


def _describe(
    queries: int,
    keys: int,
    q_offset: int | Tensor,
    *,
    mask_function: Any,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Mask | None:
    """None if the function has a piece that is not known."""
    from transformers.masking_utils import prepare_padding_mask

    ahead = behind = documents = None  # how many keys a query sees on each side of its own
    for name, values in _pieces(mask_function):
        if name == "causal" and ahead is None:
            ahead = 0
        elif name == "window" and behind is None:
            behind = values["sliding_window"] - 1
        elif name == "two-sided window" and ahead is behind is None:
            ahead = behind = values["sliding_window"]
        elif name == "documents" and documents is None:
            documents = values["packed_sequence_mask"]
        else:
            return None
    if ahead is None and behind is not None:
        return None

    padding = prepare_padding_mask(attention_mask, keys, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + keys]
        if padding.is_cpu and not is_recording() and padding.all():
            padding = None
    spans = None
    if documents is not None:
        if isinstance(q_offset, Tensor) or q_offset or kv_offset or queries != keys:
            return None
        documents = documents.contiguous()  # each token's document, numbered in rising order
        ends = [torch.searchsorted(documents, documents, right=right) for right in (False, True)]
        spans = torch.stack(ends, -1).int()
    if ahead is None:
        return Mask(spans=spans, padding=padding)
    window = None if behind is None else behind + 1 + ahead
    if not isinstance(q_offset, Tensor) or (q_offset.is_cpu and not is_recording()):
        return Mask(int(q_offset) - kv_offset + ahead, window, spans, padding)
    # Reading the offset would wait for the device.
    stops = torch.arange(1, queries + 1, device=q_offset.device) + (q_offset - kv_offset + ahead)
    starts = torch.zeros_like(stops) if window is None else stops - window
    return Mask(spans=torch.stack([starts, stops], -1).int()[None], padding=padding)


def _pieces(function: Any) -> list[tuple[str, dict[str, Any]]]:
    """The conditions that a mask function joins by "and": their names, and the values they hold."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if function is causal_mask_function:
        return [("causal", {})]
    if function is bidirectional_mask_function:
        return []
    # The compiler does not show what a closure holds.
    code: Any = None if torch.compiler.is_compiling() else getattr(function, "__code__", None)
    if code is None or code not in _known_pieces():
        return [("unknown", {})]
    name = _known_pieces()[code]
    held = [cell.cell_contents for cell in function.__closure__]
    values = dict(zip(code.co_freevars, held, strict=True))
    if name != "and":
        return [(name, values)]
    pieces = [piece for each in values["mask_functions"] for piece in _pieces(each)]
    if [name for name, _ in pieces] == ["by position", "documents"]:
        # Within a document, positions differ from indices by a constant. The other known pieces
        # depend only on the distance between a query and a key, so they mean the same by either.
        return [*_pieces(pieces[0][1]["mask_function"]), pieces[1]]
    return pieces


@cache
def _known_pieces() -> dict[Any, str]:
    """By their code objects, which all the functions that one factory makes have in common."""
    from transformers import masking_utils as utils

    anything: Any = None
    samples = {
        "and": utils.and_masks(),
        "window": utils.sliding_window_overlay(anything),
        "two-sided window": utils.sliding_window_bidirectional_overlay(anything),
        "documents": utils.packed_sequence_mask_function(anything),
    }
    if remap := getattr(utils, "remap_positions_for_packed_sequence", None):  # newer releases
        samples["by position"] = remap(anything, anything)
    return {function.__code__: name for name, function in samples.items()}
