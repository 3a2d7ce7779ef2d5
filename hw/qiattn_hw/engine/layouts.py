"""The engine's sizes, and every record that travels between its blocks.

Query head ``h`` of a group belongs to slice ``h % SLICES``. A group of more than ``SLICES`` heads
takes two *rounds*: each piece of work is done once for each.
"""

import enum
from typing import Any

from amaranth import Cat, Value, signed
from amaranth.lib.data import ArrayLayout, StructLayout

from qiattn.engine import formats as f
from qiattn.engine import latency, tiles
from qiattn.engine.layout import BEAT, BLOCK
from qiattn.formats import COUNT_BITS, HALF_BITS, PROB_FRAC, SUM_BITS
from qiattn.search import PAGE
from qiattn_hw.layouts import layout_of

SLICES, RING_SLOTS = latency.SLICES, latency.RING_SLOTS
ROUNDS = f.MOST_GROUP // SLICES
#: Channels in a beat from memory, and so multipliers in a slice.
CHANNELS = BEAT
#: Tokens whose scores are read together. They are a *group*, and a page has ``GROUPS``.
LANES = latency.SCAN_LANES
GROUPS = PAGE // LANES
PAGES = f.MOST_TOKENS // PAGE

BEAT_BITS = 8 * BEAT
BLOCK_BEATS = BLOCK // BEAT
#: Inside the engine, an address counts beats or blocks.
BEAT_ADDRESS_BITS, BLOCK_ADDRESS_BITS = 28, 25
#: A count of bursts: a slot, and one more bit to tell a full ring from an empty one.
BURST_COUNT_BITS = RING_SLOTS.bit_length()

HEADER = layout_of(tiles.HEADER, 2 * BEAT_BITS)
DESCRIPTOR = layout_of(tiles.DESCRIPTOR, BEAT_BITS)
SETTINGS = layout_of(tiles.SETTINGS, BEAT_BITS)
RESULT = layout_of(tiles.RESULT, BEAT_BITS)
STATUS = layout_of(tiles.STATUS, BEAT_BITS)
FAULT_BITS = tiles.STATUS["fault"].width

TOKEN = StructLayout({"lane": range(LANES), "group": range(GROUPS), "page": range(PAGES)})
HEAD = StructLayout({"slice": range(SLICES), "round": range(ROUNDS)})

#: What the header says of a step. It stands still until the reply has ended. The newest token's
#: page is also the count of coded pages.
STEP = StructLayout(
    {
        "newest": TOKEN,
        "dense": 1,
        "fetch_gap": signed(f.FETCH_GAP_BITS),
        "row_beats": range(BLOCK_BEATS + 1),
        "last_query": HEAD,
        "last_head": tiles.HEADER["heads"].width,
        "head_beats": 19,
    }
)
#: Addresses in blocks. ``stop`` is the first that is outside.
SPAN = StructLayout({"start": BLOCK_ADDRESS_BITS, "stop": BLOCK_ADDRESS_BITS})
CACHE = StructLayout({"base": BLOCK_ADDRESS_BITS, "size": BLOCK_ADDRESS_BITS})
TOPS = StructLayout({"keys": f.SCALE_EXPONENT_BITS, "values": f.SCALE_EXPONENT_BITS})


class Kind(enum.IntEnum):
    """What a beat holds. A *record* is what is read as one piece: any of the first six.

    A page's summary is one record. It starts with its steps, and its origin and codes follow.
    """

    SURE_KEY = 0
    STEPS = 1
    KEY = 2
    VALUE = 3
    MEAN = 4
    COPY = 5
    ORIGIN = 6
    CODES = 7


class Pass(enum.IntEnum):
    """Why scores are read."""

    ESTIMATE = 0  # Z, from the estimates
    SELECT = 1  # which tokens to fetch
    NORMALISE = 2  # Z again, now that those have logits
    MARK = 3  # the operator's sums
    WEIGH = 4  # the probability of a token, or of a page's unfetched tokens


_KIND_BITS = _PASS_BITS = 3

#: ``offset`` counts beats from the cache's base.
EXTENT = StructLayout({"offset": BEAT_ADDRESS_BITS, "beats": tiles.DESCRIPTOR["beats"].width})
BURST = StructLayout({"offset": BEAT_ADDRESS_BITS, "beats": range(BLOCK_BEATS + 1), "write": 1})
#: Goes with each burst that is read. A load's ``token`` is 1 in its last burst, and otherwise 0.
TAG = StructLayout({"kind": _KIND_BITS, "token": TOKEN, "ends_record": 1})
READ = StructLayout({"extent": EXTENT, "kind": _KIND_BITS, "token": TOKEN})
#: A record that is all in the ring. ``stop`` counts the bursts up to its end.
RECORD = StructLayout({"kind": _KIND_BITS, "token": TOKEN, "stop": BURST_COUNT_BITS})

#: One beat's work. A *run* is the beats of one row, or of one page's codes, in one round.
OPERATION = StructLayout(
    {
        "kind": _KIND_BITS,
        "token": TOKEN,
        "round": range(ROUNDS),
        "part": range(BLOCK_BEATS),  # which 16 channels
        "channel": range(CHANNELS),  # which of those, for codes
        "low": 1,  # the low bytes of a wide row
        "first": 1,
        "last": 1,
    }
)

#: One read of a group's scores. A run is a page in one round, or a single token that is weighed.
SCAN = StructLayout(
    {
        "purpose": _PASS_BITS,
        "page": range(PAGES),
        "group": range(GROUPS),
        "round": range(ROUNDS),
        "mask": LANES,  # the tokens that take part
        "doubted": 1,  # whether the page's doubt applies
        "first": 1,
        "last": 1,
        "opens": 1,  # whether the run is the pass's first, or its last, in this round
        "closes": 1,
    }
)
FETCHED = StructLayout({"page": range(PAGES), "group": range(GROUPS), "mask": LANES})

DATA = ArrayLayout(signed(f.DATA_BITS), CHANNELS)
#: Half of the 16 channels in one part of a query.
QUERY = StructLayout(
    {
        "head": HEAD,
        "part": range(BLOCK_BEATS),
        "half": 1,
        "channels": ArrayLayout(signed(f.QUERY_BITS), BEAT_BITS // HALF_BITS),
    }
)
HEAD_SETTINGS = StructLayout({"head": HEAD, "settings": SETTINGS})

#: A query's channel times a datum, and any sum of weighted values.
PRODUCT_BITS = f.QUERY_BITS + f.DATA_BITS - 1
#: One beat's terms, summed.
BEAT_SUM = signed(PRODUCT_BITS - f.TERM_DROP + 4)
SCORES = ArrayLayout(signed(f.SCORE_BITS), LANES)
DOUBT = StructLayout({"doubt": int(f.DOUBTS.max()).bit_length(), "wild": 1})
#: A slice's sums of amplitudes, unmarked and marked, and its count of marked tokens.
MARKS = StructLayout({"sums": ArrayLayout(SUM_BITS - 1, 2), "count": COUNT_BITS})
#: The channels of one part of an output, before they are converted.
OUTPUTS = ArrayLayout(signed(PROB_FRAC + 2), CHANNELS)
PEEK = StructLayout({"part": range(BLOCK_BEATS), "round": range(ROUNDS)})


def is_kind(operation: Any, *kinds: Kind) -> Any:
    """Whether a flow has an operation of one of these kinds."""
    return operation.valid & operation.p.kind.matches(*kinds)


def ends_run(operation: Any, *kinds: Kind) -> Any:
    """Whether it is the last beat of such a run."""
    return is_kind(operation, *kinds) & operation.p.last


def is_pass(scan: Any, *purposes: Pass) -> Any:
    """Whether a flow has a scan for one of these passes."""
    return scan.valid & scan.p.purpose.matches(*purposes)


def is_zero(record: Any) -> Any:
    """Whether all of a record's bits are 0."""
    return ~Value.cast(record).any()


def page_address(page: Any, round_: Any) -> Any:
    """The place in a table with an entry for each page and round."""
    return Cat(page, round_)
