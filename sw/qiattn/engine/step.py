"""The fixed-point model of one key/value head's step. It follows the engine's passes.

Scores are ``[query heads, pages, 64]``: each token's logit or estimate, in 32nds of an octave.
"""

from typing import NamedTuple

import numpy as np

from qiattn.engine import arithmetic as a
from qiattn.engine import formats as f
from qiattn.engine.coding import Pages
from qiattn.engine.layout import FIRST_TOKEN_SLOT, Layout, coded_pages
from qiattn.fixed import lanes, scalars
from qiattn.formats import PROB_FRAC
from qiattn.search import PAGE
from qiattn.settings import Settings

_LOWEST = -1 << f.SCORE_BITS - 1
# The four codes in each byte, as the signed numbers that they are.
_CODES = ((np.arange(256)[:, None] >> 2 * np.arange(4)) + 2 & 3).astype(np.float32) - 2


class Outcome(NamedTuple):
    """Each query head's binary16 patterns and result, and which tokens were fetched."""

    channels: np.ndarray
    results: list[dict[str, int]]
    fetched: np.ndarray


def step(
    memory: np.ndarray, header: dict[str, int], settings: list[dict[str, int]], halves: np.ndarray
) -> Outcome:
    """Attend to one head.

    Args:
        memory: signed bytes, from the head's start.
        header, settings: their fields, with the signed ones as signed numbers.
        halves: ``[query heads, width]`` binary16 patterns.
    """
    layout, tokens = Layout(header["width"]), header["tokens"]
    coded = coded_pages(tokens)
    records = memory[layout.sure_bytes : layout.head_bytes(tokens)].reshape(coded + 1, -1)
    pages, queries = Pages(records, layout), a.query(halves)
    # Each query head's settings bring the tops, and the last ones count.
    key_top, value_top = settings[-1]["key_top"], settings[-1]["value_top"]
    biases = np.array([[each["bias"]] for each in settings], np.int64)

    def wide_logits(rows: np.ndarray) -> np.ndarray:
        return np.asarray(a.dot(np.tile(queries, 2), a.unpack_wide_rows(rows, key_top)) + biases)

    live = (np.arange((coded + 1) * PAGE) < tokens).reshape(-1, PAGE)
    sure = live.copy()
    sure[:coded], sure[0, 0] = False, True
    slots = np.nonzero(sure)[1]
    slots[0] = FIRST_TOKEN_SLOT
    sure_rows = memory[: layout.sure_bytes].reshape(FIRST_TOKEN_SLOT + 1, -1)
    sure_logits = wide_logits(sure_rows[slots, : 2 * layout.width])
    bases = wide_logits(pages.origins[:coded])

    scores, fetched = np.zeros((len(queries), *live.shape), np.int64), live
    if not header["dense"]:
        offsets, doubts, wild = _screen(queries, pages, coded, key_top)
        scores[:, :coded] = a.saturate(bases, f.LOGIT_BITS)[..., None] + offsets
    scores[:, sure] = a.saturate(sure_logits, f.LOGIT_BITS)
    if not header["dense"]:
        fetched = sure | live & _selected(scores, live, doubts, wild, header["fetch_gap"])

    page, token = np.nonzero(fetched & ~sure)
    units = pages.keys[page, token].astype(np.int64) - f.KEY_OFFSET << 8
    logits = a.dot(queries, a.unpack(units, pages.steps[page], key_top)) + bases[:, page]
    scores[:, page, token] = a.saturate(logits, f.LOGIT_BITS)

    tops, log_z = _log_sum(np.where(live, scores, _LOWEST), np.zeros_like(scores[..., 0]))
    rows = zip(scores, tops, log_z, settings, strict=True)
    probs, steps = zip(*(_operator(live, *row) for row in rows), strict=True)
    every = np.stack(probs)
    weights = np.concatenate([every[:, fetched], (every * ~fetched)[:, :coded].sum(-1)], 1)
    weights >>= PROB_FRAC - f.WEIGHT_FRAC
    values = a.unpack_rows(np.concatenate([pages.values[fetched], pages.means[:coded]]), value_top)
    # Every partial sum is below 2^53, so float64 is exact, and far quicker than integers.
    sums = (weights.astype(np.float64) @ values.astype(np.float64)).astype(np.int64)
    results = [
        {
            "total": int(total),
            "fetched": int(fetched.sum()),
            "steps": taken,
            "saturated": int(top >= (1 << f.LOGIT_BITS - 1) - 1),
        }
        for total, taken, top in zip(weights.sum(1), steps, tops, strict=True)
    ]
    return Outcome(a.output(sums), results, fetched.ravel()[:tokens])


def _screen(
    queries: np.ndarray, pages: Pages, coded: int, top: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What the codes add to each page's base; and for every page its doubt, and if it is wild."""
    cells = a.unpack(np.array(f.CELL_UNITS << 8), pages.steps[:coded], top)
    slopes = a.slope(a.terms(queries, cells))
    codes = _CODES.take(pages.codes[:coded], 0).reshape(coded, queries.shape[1], PAGE)
    # These sums are below 2^24, so float32 is exact.
    offsets = (slopes.swapaxes(0, 1).astype(np.float32) @ codes).swapaxes(0, 1).astype(np.int64)
    index = a.log2((slopes * slopes).sum(-1)) >> f.DOUBT_DROP
    newest_page = ((0, 0), (0, 1))
    doubts, wild = f.DOUBTS[index.clip(0, len(f.DOUBTS) - 1)], index >= len(f.DOUBTS)
    return offsets, np.pad(doubts, newest_page), np.pad(wild, newest_page)


def _selected(
    scores: np.ndarray, live: np.ndarray, doubts: np.ndarray, wild: np.ndarray, fetch_gap: int
) -> np.ndarray:
    """The tokens that any query head wants."""
    # The first token has no doubt, so it is summed as if it were a page of its own.
    runs = np.concatenate([np.full_like(scores[:, :1], _LOWEST), scores], 1)
    runs[:, 1:][~live | wild[..., None]] = _LOWEST
    runs[:, 0, 0], runs[:, 1, 0] = scores[:, 0, 0], _LOWEST
    _, log_z = _log_sum(runs, np.pad(np.maximum(doubts - f.TRUSTED, 0), ((0, 0), (1, 0))))
    bounds = log_z[:, None] - fetch_gap - doubts
    return np.asarray(((scores >= bounds[..., None]) | wild[..., None]).any(0))


def _log_sum(scores: np.ndarray, distrust: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each query head's largest score and ``log2(Z)``, with each page lowered by its distrust.

    A page is summed against the largest score so far, rounded up to a whole octave. When that
    rises, the total so far is shifted down.
    """
    tops = np.maximum.accumulate(scores.max(-1) - distrust, 1)
    octaves = -(-tops >> f.OCTAVE_FRAC)
    gaps = (octaves * f.OCTAVE + distrust)[..., None] - scores
    sums = lanes.probability(a.amplitude(gaps), np.zeros((), np.int64)).sum(-1)
    totals = []
    for page_sums, references in zip(sums, octaves, strict=True):
        levels, starts = np.unique(references, return_index=True)
        total, rises = 0, np.diff(levels, prepend=levels[0])
        for rise, part in zip(rises, np.add.reduceat(page_sums, starts), strict=True):
            total = (total >> int(rise)) + int(part)
        totals.append(total)
    return tops[:, -1], a.log2(np.array(totals)) + (octaves[:, -1] - PROB_FRAC) * f.OCTAVE


def _operator(
    live: np.ndarray, scores: np.ndarray, top: int, log_z: int, given: dict[str, int]
) -> tuple[np.ndarray, int]:
    """One query head's probabilities, and the steps taken. The scalars are the core's."""
    settings = Settings(**{name: given.get(name, 0) for name in Settings._fields})
    psi = a.amplitude(log_z - scores) * live
    marked = live & (scores >= (top if settings.relative else log_z) - given["mark_gap"])
    marked_sum, marked_count = psi[marked].sum(), marked.sum()
    sums = np.array([[psi.sum() - marked_sum], [marked_sum]], np.int64)
    counts = np.array([[live.sum() - marked_count], [marked_count]], np.int64)
    gains, steps = scalars.recurrence(sums, counts, settings)
    shifts, floors = (
        np.where(marked, pair[1], pair[0]) for pair in scalars.coefficients(gains, counts, settings)
    )
    return lanes.probability(psi + shifts, floors) * live, int(steps[0])
