"""One decode step as the CPU's kernel sees it: where everything is, and who does which page.

A *head* is one key/value head of one sequence, and a *row* is one of the query heads that share it.
Pages are counted from the one that holds the first token seen.
"""

from typing import Any, NamedTuple

import numpy as np

from qiattn.search import PAGE
from qiattn.torch.kernels.cpu import vectors
from qiattn.torch.kernels.cpu.launch import inlined, pointer_to

FLOAT32, FLOAT16, BFLOAT16 = range(3)
KEYS, VALUES, SUMMARIES, _PAGES_IN_HEAD = range(4)
#: Channels in a vector. Rows are a multiple of this wide.
LANES = 16
LINE = 64  # bytes
#: Threads take the pages in turn, this many at a time. So each gets its share of every head, and of
#: the newest pages, where the most is fetched.
RUN = 8


class Step(NamedTuple):
    """Addresses, sizes and strides in bytes. The keys and values are either paged or strided.

    Attributes:
        page_table: of a paged cache, from its first page that is seen. 0 for strided tensors.
        first: the first token seen, and ``stop`` the one after the newest, counted from that page.
        padding: a byte for each of those tokens, or 0 if none is hidden.
        logits: float32 ``[2, rows, pages, 64]``: the logits, and then the probabilities.
        page_notes: float32 ``[rows, 3, pages]``: doubts, trusted maxima, and sums below those.
        fetched: int64 ``[heads, pages]``, with a bit for each token that is read.
        live: the same, with a bit for each token that is seen.
        counts: int32 ``[parts, heads]``: the tokens that each thread fetched. May be 0.
        own: scratch for each thread, ``own_bytes`` apart.
    """

    query: int
    out: int
    table: int
    table_heads: int
    heads: int
    groups: int
    members: int
    width: int
    value_width: int
    kind: int
    page_table: int
    summary_bytes: int
    key: int
    key_batch: int
    key_head: int
    key_token: int
    value: int
    value_batch: int
    value_head: int
    value_token: int
    padding: int
    padding_batch: int
    first: int
    stop: int
    pages: int
    scale: float
    softcap: float
    level: float
    read_whole: int
    counts: int
    logits: int
    page_notes: int
    fetched: int
    live: int
    own: int
    own_bytes: int


@inlined
def floats(address: int) -> Any:
    return pointer_to(address, np.float32)


@inlined
def integers(address: int) -> Any:
    return pointer_to(address, np.int64)


@inlined
def page_at(step: Step, head: int, page: int, which: int) -> int:
    """The address of a page's keys, values or summary."""
    token = step.key_token if which == KEYS else step.value_token
    if step.page_table:
        entry = integers(step.page_table + 32 * page)
        size = step.summary_bytes if which == SUMMARIES else PAGE * token
        return int(entry[which] + head * entry[_PAGES_IN_HEAD] * size)
    batch, group = head // step.groups, head % step.groups
    if which == KEYS:
        return step.key + batch * step.key_batch + group * step.key_head + page * PAGE * token
    return step.value + batch * step.value_batch + group * step.value_head + page * PAGE * token


@inlined
def logits_at(step: Step, row: int, page: int) -> int:
    return step.logits + 4 * PAGE * (row * step.pages + page)


@inlined
def probs_at(step: Step, row: int, page: int) -> int:
    return int(logits_at(step, step.heads * step.members + row, page))


@inlined
def first_page(head: int, part: int, parts: int) -> int:
    """The first of a head's pages that this thread takes."""
    return (part + head) % parts * RUN


@inlined
def next_page(page: int, parts: int) -> int:
    return page + 1 + (0 if (page + 1) & (RUN - 1) else (parts - 1) * RUN)


@inlined
def channels(step: Step, row: int, first: int) -> Any:
    """A vector of a key or a value, in float32."""
    if step.kind == FLOAT32:
        return vectors.load(row + 4 * first, LANES)
    if step.kind == FLOAT16:
        return vectors.load_float16(row + 2 * first, LANES)
    return vectors.load_bfloat16(row + 2 * first, LANES)


@inlined
def prefetch(address: int, size: int) -> None:
    for at in range(address, address + size, LINE):
        vectors.prefetch(at)
