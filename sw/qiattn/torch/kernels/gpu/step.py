"""What the kernels of a decode step share: how it is split, and where things lie in memory.

A *team* is up to eight query heads of one sequence that share a key/value head. A program takes
one team and one *part* of the keys. The kernels pass their results on in each team's *notes*.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from qiattn import search
from qiattn.torch.kernels import inputs
from qiattn.torch.kernels.gpu.shared import ALIGNMENT, HALF_LOG2_E, for_triton, rows_at

PAGE, CODES_IN_WORD = tl.constexpr(search.PAGE), tl.constexpr(inputs.CODES_IN_WORD)
KEYS, VALUES, SUMMARIES, _PAGES_IN_HEAD = (tl.constexpr(column) for column in range(4))
LARGEST_TEAM = 8
#: The screen's programs are one warp each, so it takes more of them to fill a GPU.
MOST_PARTS, MOST_SCREEN_PARTS = tl.constexpr(32), tl.constexpr(128)
#: Each head sums its values four times, weighted by these powers of ``u``. As ``u`` is at most 1,
#: an endless power leaves only the value of the best key.
SQUARED, LINEAR, PLAIN, BEST, POWERS = (tl.constexpr(index) for index in range(5))
#: With each such sum go a part's largest score, its next largest, its least, and the weights' sum.
TOP, SECOND, LEAST, MASS, _NUMBERS = (tl.constexpr(index) for index in range(5))
#: A part's share of Z is a maximum, a sum below it, and the tokens seen.
_SHARE = tl.constexpr(3)

summary_size = triton.constexpr_function(inputs.summary_size)


class Notes(NamedTuple):
    """Where each array starts in a team's notes. A *column* is one power of one member.

    Attributes:
        sums: ``[parts, columns, value width]``.
        numbers: ``[4, columns, MOST_PARTS]``.
        scores: ``[tokens, members]``. A search fills in only the fetched tokens.
        estimates: ``[tokens, members]``. This and the rest are only for a search.
        shares: ``[3, MOST_SCREEN_PARTS, members]``.
        chosen: int32 ``[tokens]``. Each part lists its fetched tokens from its own first place.
        were_fetched: int8 ``[tokens]``.
        doubts: ``[pages, members]``.
    """

    sums: Any
    numbers: Any
    scores: Any
    estimates: Any
    shares: Any
    chosen: Any
    were_fetched: Any
    doubts: Any
    end: Any


def _lay_out(sums: Any, parts: Any, pages: Any, members: Any, width: Any) -> Any:
    numbers = sums + parts * members * POWERS * width
    scores = numbers + members * POWERS * _NUMBERS * MOST_PARTS
    estimates = scores + pages * PAGE * members
    shares = estimates + pages * PAGE * members
    chosen = shares + members * _SHARE * MOST_SCREEN_PARTS
    were_fetched = chosen + pages * PAGE
    doubts = were_fetched + pages * (PAGE // 4)
    end = doubts + pages * members
    return Notes(sums, numbers, scores, estimates, shares, chosen, were_fetched, doubts, end)


_lay_out_in_kernel = for_triton(_lay_out, dict(globals()))


def split(pages: int, teams: int, programs: int, most_parts: int) -> tuple[int, int]:
    """The parts that give about so many programs, and the pages in each."""
    part_pages = -(-pages // min(max(programs // teams, 1), most_parts))
    return -(-pages // part_pages), part_pages


def room_for_notes(parts: int, pages: int, members: int, width: int, searches: bool) -> int:
    """The float32 numbers in a team's notes, in units of ``ALIGNMENT``."""
    notes = _lay_out(0, parts, pages, members, width)
    return -(-int(notes.end if searches else notes.estimates) // int(ALIGNMENT.value))


@triton.jit
def notes_of(team: tl.tensor, job: tl.tuple, size: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    """``job`` is all teams' notes, one team's room, and the parts and pages."""
    notes, room, parts, pages = job
    return _lay_out_in_kernel(
        notes + team.to(tl.int64) * room * ALIGNMENT, parts, pages, size, width
    )


@triton.jit
def take_team(
    query: tl.tuple,
    team: tl.tensor,
    member: tl.tensor,
    heads: tl.tensor,
    groups: tl.tensor,
    width: tl.constexpr,
    size: tl.constexpr,
) -> tl.tuple:
    """A team's sequence and key/value head, and these members' queries.

    In a team that is not full, the spare members repeat the last.
    """
    start, batch_stride, head_stride = query
    members = heads // groups
    teams = tl.cdiv(members, size)
    batch, group = (team // teams // groups).to(tl.int64), team // teams % groups
    head = group * members + tl.minimum(team % teams * size + member, members - 1)
    starts = start + (batch * batch_stride + head * head_stride) * ALIGNMENT
    return batch, group, rows_at(starts, None, width)


@triton.jit
def are_seen(
    tokens: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    padding: tl.tensor,
    own_padding: tl.tensor,
) -> tl.tensor:
    """``own_padding`` is where this sequence's token 0 is, or would be, in ``padding``."""
    seen = (tokens >= first) & (tokens < stop)
    if padding is not None:
        seen = tl.load(padding + own_padding + tokens, seen, 0) != 0
    return seen


@triton.jit
def page_at(
    table: tl.tensor,
    which: tl.constexpr,
    head: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    size: tl.constexpr,
    kind: tl.constexpr,
) -> tl.tensor:
    """The keys, the values or the summary of each token's page, which has ``size`` numbers."""
    entry = table + tl.where(wanted, tokens // PAGE * 4, 0)
    # Pages are aligned. Told so, the compiler loads several numbers at once.
    start = tl.multiple_of(tl.load(entry + which).to(tl.pointer_type(kind)), 16)
    return start + head * tl.load(entry + _PAGES_IN_HEAD) * size


@triton.jit
def paged_rows(
    table: tl.tensor,
    which: tl.constexpr,
    head: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    width: tl.constexpr,
    kind: tl.constexpr,
) -> tl.tensor:
    """Where these tokens' keys or values start."""
    return page_at(table, which, head, tokens, wanted, PAGE * width, kind) + tokens % PAGE * width


@triton.jit
def means_at(
    table: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    key_width: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Where the mean value of each token's page starts."""
    size: tl.constexpr = summary_size(key_width, width)
    return page_at(table, SUMMARIES, head, tokens, wanted, size, tl.float32) + (size - width)


@triton.jit
def rates_of(column: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Each column's weights are ``exp2(rate * (score - top))``."""
    power = column % POWERS
    rate = tl.where(power == SQUARED, 2.0, tl.where(power == LINEAR, 1.0, 0.0))
    return tl.where(power == BEST, 1e38, rate * unit * HALF_LOG2_E)
