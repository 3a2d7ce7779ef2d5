"""What the kernels of a decode step share: how it is split, and where a block of the cache lies.

A *team* is the query heads of one sequence that share a key/value head. A program takes one team
and one *part* of the keys, a block at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qiattn import search
from qiattn.torch.kernels import inputs
from qiattn.torch.kernels.gpu.shared import ALIGNMENT, rows_at

PAGE, CODES_IN_WORD = tl.constexpr(search.PAGE), tl.constexpr(inputs.CODES_IN_WORD)
KEYS, VALUES, SUMMARIES, _PAGES_IN_HEAD = (tl.constexpr(column) for column in range(4))
MOST_PARTS = tl.constexpr(64)
# Several for each processor of a large GPU.
_PROGRAMS = 512
_BLOCK_BYTES = 16384


summary_size = triton.constexpr_function(inputs.summary_size)


class Split(NamedTuple):
    """Tokens in a block, blocks in all, blocks in a part, parts, and loads kept in flight."""

    block: int
    blocks: int
    part_blocks: int
    parts: int
    stages: int

    @classmethod
    def of(cls, tokens: int, teams: int, query: Tensor, out: Tensor) -> "Split":
        """Enough parts to fill the GPU. A block never crosses a page."""
        row_bytes = triton.next_power_of_2(max(query.shape[3], out.shape[3])) * out.element_size()
        block = min(_BLOCK_BYTES // row_bytes, search.PAGE)
        blocks = max(triton.cdiv(tokens, block), 1)
        part_blocks = triton.cdiv(blocks, min(triton.cdiv(_PROGRAMS, teams), MOST_PARTS.value))
        stages = 3 if block * row_bytes < _BLOCK_BYTES else 2
        return cls(block, blocks, part_blocks, triton.cdiv(blocks, part_blocks), stages)


@triton.jit
def take_team(
    query: tl.tensor,
    query_batch: tl.tensor,
    query_head: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    groups: tl.tensor,
    width: tl.constexpr,
    size: tl.constexpr,
) -> tl.tuple:
    """This program's sequence and key/value head, and its team's rows, members and queries.

    More heads than ``size`` make several teams.
    """
    team, members = tl.program_id(0) // parts, heads // groups
    teams = tl.cdiv(members, size)
    batch, group = (team // teams // groups).to(tl.int64), team // teams % groups
    member = team % teams * size + tl.arange(0, size)
    is_member, head = member < members, group * members + member
    starts = query + (batch * query_batch + head * query_head) * ALIGNMENT
    return batch, group, batch * heads + head, is_member, rows_at(starts, is_member, width)


@triton.jit
def are_seen(
    columns: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    padding: tl.tensor,
    own_padding: tl.tensor,
) -> tl.tensor:
    """``own_padding`` is where this sequence's token 0 is, or would be, in ``padding``."""
    seen = (columns >= first) & (columns < stop)
    if padding is not None:
        seen = tl.load(padding + own_padding + columns, seen, 0) != 0
    return seen


@triton.jit
def page_at(
    pages: tl.tensor,
    which: tl.constexpr,
    head: tl.tensor,
    token: tl.tensor,
    size: tl.constexpr,
    kind: tl.constexpr,
) -> tl.tensor:
    """The keys, the values or the summary of a token's page, which has ``size`` numbers of them."""
    entry = pages + token // PAGE * 4
    # Pages are aligned. Told so, the compiler loads several numbers at once.
    start = tl.multiple_of(tl.load(entry + which).to(tl.pointer_type(kind)), 16)
    return start + head * tl.load(entry + _PAGES_IN_HEAD) * size


@triton.jit
def paged_rows(
    pages: tl.tensor,
    which: tl.constexpr,
    head: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    width: tl.constexpr,
    kind: tl.constexpr,
) -> tl.tensor:
    """The wanted keys or values of the block that starts at this token."""
    places = token % PAGE + tl.arange(0, wanted.shape[0])
    return rows_at(
        page_at(pages, which, head, token, PAGE * width, kind) + places * width, wanted, width
    )
