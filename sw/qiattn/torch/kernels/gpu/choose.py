"""The search's choice on a GPU: which tokens to fetch, and the sums of those that are not."""

import triton
import triton.language as tl

from qiattn import search
from qiattn.torch.kernels.gpu.shared import HIDDEN, LOWEST, amplitudes, padded, product, rows_at
from qiattn.torch.kernels.gpu.step import MOST_SCREEN_PARTS, PAGE, POWERS, means_at, notes_of

_LEAST_TOKENS = tl.constexpr(search.LEAST_TOKENS)
# Pages that are taken at once: the fewest that a product can sum over.
_PAGES = tl.constexpr(16)


@triton.jit
def choose(
    job: tl.tuple,
    teams: tl.tuple,
    cache: tl.tuple,
    span: tl.tuple,
    setting: tl.tuple,
    kind: tl.constexpr,
    width: tl.constexpr,
    value_width: tl.constexpr,
    size: tl.constexpr,
) -> tl.tuple:
    """List the fetched tokens of one part.

    Gives the list's end, and by column the others' largest estimate, their least, the sum of their
    weights, and that of their pages' means.
    """
    team, sharing, screen_parts = teams
    table, head, origin = cache
    begin, end = span
    level, unit, rates = setting
    notes = notes_of(team, job, size, value_width)
    own_bounds = _bounds(notes, screen_parts, level, unit, size)
    top, mass = tl.full([size], LOWEST, tl.float32), tl.zeros([size * POWERS], tl.float32)
    least, listed = -top, begin
    sums = tl.zeros([padded(value_width), size * POWERS], tl.float32)
    for start in range(begin, end, _PAGES * PAGE):
        firsts = start + tl.arange(0, _PAGES) * PAGE
        places = firsts[:, None] + tl.arange(0, PAGE)[None, :]
        estimate, fetched = _wanted(notes, own_bounds, firsts, end, unit, size)
        # All the heads that share a token choose together whether to fetch it.
        for turn in range(1, sharing):
            other = team - team % sharing + (team + turn) % sharing
            theirs = notes_of(other, job, size, value_width)
            bounds = _bounds(theirs, screen_parts, level, unit, size)
            fetched |= _wanted(theirs, bounds, firsts, end, unit, size)[1]
        flags = notes.were_fetched.to(tl.pointer_type(tl.int8))
        tl.store(flags + places, fetched, (firsts < end)[:, None])
        in_page = tl.sum(fetched, 1)
        rank = (tl.cumsum(in_page, 0) - in_page)[:, None] + tl.cumsum(fetched, 1) - 1
        tl.store(notes.chosen.to(tl.pointer_type(tl.int32)) + listed + rank, places, fetched != 0)
        listed += tl.sum(in_page)

        stands_in = (fetched == 0)[:, :, None] & (estimate != HIDDEN)
        estimate = tl.where(stands_in, estimate, HIDDEN)
        new_top = tl.maximum(top, tl.max(tl.max(estimate, 1), 0))
        least = tl.minimum(least, tl.min(tl.min(tl.where(stands_in, estimate, -LOWEST), 1), 0))
        u = amplitudes(estimate, new_top[None, None, :], unit)
        squared, linear, plain = tl.sum(u * u, 1), tl.sum(u, 1), tl.sum(stands_in.to(tl.float32), 1)
        # None counts as the part's best key. If one is marked, the join finds it.
        by_power = tl.join(tl.join(squared, plain), tl.join(linear, tl.zeros_like(plain)))
        weights = tl.reshape(by_power, [_PAGES, size * POWERS])
        fade = tl.exp2(_by_column(top - new_top) * rates)
        top, mass = new_top, mass * fade + tl.sum(weights, 0)
        is_used = tl.max(plain, 1) > 0
        starts = means_at(table, head, origin + firsts, firsts < end, width, value_width)
        means = rows_at(starts, is_used, value_width).to(kind)
        sums = product(tl.trans(means), weights.to(kind), sums * fade[None, :])
    tl.debug_barrier()  # each thread will read entries of the list that others wrote
    return listed, _by_column(top), _by_column(least), mass, sums


@triton.jit
def _bounds(
    notes: tl.tuple, parts: tl.tensor, level: tl.tensor, unit: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """Each member's largest trusted estimate, and how near it a logit must be to be fetched."""
    part = tl.arange(0, MOST_SCREEN_PARTS)[:, None]
    share, exists = notes.shares + part * size + tl.arange(0, size)[None, :], part < parts
    tops = tl.load(share, exists, LOWEST)
    masses = tl.load(share + MOST_SCREEN_PARTS * size, exists, 0.0)
    counts = tl.load(share + 2 * MOST_SCREEN_PARTS * size, exists, 0.0)
    top = tl.max(tops, 0)
    fade = amplitudes(tops, top[None, :], unit)
    z, tokens = tl.sum(masses * fade * fade, 0), tl.maximum(tl.sum(counts, 0), _LEAST_TOKENS)
    return top, tl.log(z * level / tokens)


@triton.jit
def _wanted(
    notes: tl.tuple,
    bounds: tl.tuple,
    firsts: tl.tensor,
    end: tl.tensor,
    unit: tl.tensor,
    size: tl.constexpr,
) -> tl.tuple:
    """A team's estimates by page, token and member, and 1 for the tokens that any member wants."""
    top, bound = bounds
    member, exists = tl.arange(0, size)[None, :], (firsts < end)[:, None]
    at = tl.arange(0, PAGE)[:, None] * size + member
    at = firsts[:, None, None] * size + at[None, :, :]
    estimate = tl.load(notes.estimates + at, exists[:, :, None], HIDDEN)
    doubt = tl.load(notes.doubts + firsts[:, None] // PAGE * size + member, exists, 0.0)
    # A NaN is not below the bound, so it is fetched and reaches the output.
    is_below = (estimate - top[None, None, :]) * unit < (bound[None, :] - doubt)[:, None, :]
    return estimate, tl.max((~is_below & (estimate != HIDDEN)).to(tl.int32), 2)


@triton.jit
def _by_column(by_member: tl.tensor) -> tl.tensor:
    size: tl.constexpr = by_member.shape[0]
    return tl.reshape(tl.broadcast_to(by_member[:, None], [size, POWERS]), [size * POWERS])
