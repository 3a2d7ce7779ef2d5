"""A decode step on a paged cache, by the search or, where that is quicker, by reading it all."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from qiattn.search import LONGEST_UNSEARCHED, Search
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.pages import Pages
from qiattn.torch.kernels import devices
from qiattn.torch.kernels.heads import Heads
from qiattn.torch.kernels.inputs import WIDEST, PagedInputs

if TYPE_CHECKING:
    from qiattn.torch.attention.uploaded import UploadedPages

#: A head that fetches more than this share is read whole, and is tried again every so many tokens.
MOST_FETCHED, RETRY_TOKENS = 0.7, 32


class Searched(NamedTuple):
    """A step's ``[batch, heads, 1, value width]`` output, and the tokens that it fetched.

    ``counts`` is ``[any, batch, key/value heads]``, and is to be summed over its first axis.
    It may be None if it was not asked for.
    """

    output: Tensor
    counts: Any


def search_step(
    call: Call,
    pages: Pages,
    heads: Heads,
    level: float,
    stop: int,
    read_whole: Tensor | None = None,
    *,
    counted: bool = True,
) -> Searched:
    """The search just as it is defined, over the tokens before ``stop``.

    Of the call, only the query, the padding and the scale are read.
    """
    query, (width, padded_value_width) = call.query, pages.padded_widths
    if query.dtype != pages.shape.dtype:  # under autocast
        query = query.to(pages.shape.dtype)
    if query.shape[3] != width:
        query = torch.nn.functional.pad(query, (0, width - query.shape[3]))
    (batch, query_heads, _, _), (_, groups, _, value_width, _, device) = query.shape, pages.shape
    out = query.new_empty((batch, query_heads, 1, padded_value_width))
    table, first, padding = heads.table(device), pages.first_seen(stop - 1), call.mask.padding
    inputs = PagedInputs(
        query, table, pages.table, groups, padding, first, stop, call.scale, level, read_whole
    )
    counts = devices.kernels_for(query).search(inputs, out, counted)
    return Searched(out if value_width == padded_value_width else out[..., :value_width], counts)


def why_not_searched(call: Call, pages: "Pages | UploadedPages") -> str | None:
    """What in a decode step's call the search cannot serve, or None."""
    query, mask, shape = call.query, call.mask, pages.shape
    if call.softcap is not None:
        return "soft-capping"
    if call.biases or mask.rows or mask.spans is not None or mask.causal_offset is not None:
        return "a bias, or a mask other than padding"
    if call.with_weights or call.dropout:
        return "attention weights or dropout"
    if max(shape.width, shape.value_width) > WIDEST or not call.scale > 0:
        return f"a head wider than {WIDEST}, or a scale that is not above 0"
    batch, heads, _, width = query.shape
    is_alike = (batch, width, query.device) == (shape.batch, shape.width, shape.device)
    if not is_alike or heads % shape.heads:
        return "queries of another shape than the keys'"
    if mask.padding is not None and not mask.fits(
        query, pages.length - pages.first_seen(pages.length - 1)
    ):
        return "a mask of another shape than the keys'"
    if not pages.has_kernels:
        return f"{shape.dtype} on {shape.device}, for which it has no kernel"
    return None


def quickest_step(
    call: Call, pages: Pages, heads: Heads, search: Search, stop: int, *, counted: bool = True
) -> Searched:
    """Like :func:`search_step`, but what the search would only slow down is read whole."""
    tokens = stop - pages.first_seen(stop - 1)
    if tokens <= LONGEST_UNSEARCHED or not search.level:
        return search_step(call, pages, heads, 0.0, stop, counted=counted)
    if pages.read_whole is not None and stop % RETRY_TOKENS:
        return search_step(
            call, pages, heads, search.level, stop, pages.read_whole, counted=counted
        )
    searched = search_step(call, pages, heads, search.level, stop)
    pages.read_whole = searched.counts.sum(0) > MOST_FETCHED * tokens
    return searched
