"""The proofs. Each keeps some blocks of the core or the engine, and lets the rest do anything."""

from itertools import pairwise
from typing import NamedTuple

from qiattn.geometry import Geometry
from qiattn_hw.sizes import Sizes

#: The build that is proved. It is small, so that the solver can fill every buffer and table.
SIZES = Sizes(
    geometry=Geometry(lanes=2, max_row=8), buffer_beats=4, slack_beats=2, rows_in_flight=2
)


class Proof(NamedTuple):
    """Claims and covers are chosen by shell patterns.

    Attributes:
        keeps: the blocks whose logic is kept. The wiring between all blocks always is.
        assumes: claims of other proofs. Those of a later proof are assumed only of earlier
            cycles, so that no circle of proofs can support itself.
        induction: prove by induction over this many cycles, where reachability is slow.
        bound: only search this many cycles for a failure, where both are slow.
    """

    name: str
    keeps: tuple[str, ...]
    proves: tuple[str, ...]
    assumes: tuple[str, ...]
    covers: tuple[str, ...]
    induction: int = 0
    bound: int = 0


def _links(kind: str, *places: str) -> tuple[str, ...]:
    return tuple(f"{kind}: {first} to {second}" for first, second in pairwise(places))


def _unit(
    block: str, *places: str, proves: tuple[str, ...] = (), assumes: tuple[str, ...] = ()
) -> Proof:
    """A block that rows pass through, from the first of ``places`` to the last."""
    return Proof(
        block,
        (block,),
        (*_links("order", *places), *proves),
        (*_links("fit", *places), *assumes),
        _links("drain", *places[-2:]),
    )


def _buffer(name: str, source: str, ready: str, tickets: str, *also: str) -> tuple[Proof, ...]:
    """A row buffer, whose ``tickets`` follow the rows from ``source`` once they are ``ready``."""
    keeps, beats = (name,), f"into {name}: *"
    rows = (f"order: {ready} to {tickets}", f"fit: {source} to {name}", *also)
    tables = (f"{name}: the *table*", f"order: {tickets} to {name}")
    writes: tuple[str, ...] = (f"{name}: the memory loses *", f"credit of {name}: *")
    reads = (f"{name}: the memory gives *", f"{name}.*")
    bound = 13
    if name == "marked":
        bound = 16
        writes += ("marked: the slack queue *",)
    return (
        Proof(f"{name}-rows", keeps, tables, rows, (f"drain: {source} to {name}",)),
        Proof(f"{name}-writes", keeps, writes, (beats, reads[0]), (f"{name}: *",)),
        Proof(f"{name}-reads", keeps, reads, (beats, *rows, *writes), (f"{name}: *",), bound=bound),
    )


def _path(source: str, through: str, buffer: str) -> Proof:
    """The way that beats take from one buffer to the next."""
    proves = (f"into {buffer}: *", f"delay to {buffer}: *")
    return Proof(f"to-{buffer}", (source, through), proves, (f"credit of {buffer}: *",), (), 24)


_SPANS = (
    *_links("order", "claim", "output"),
    *_links("order", "intake", "logits"),
    *_links("order", "exponential", "amplitudes"),
    *_links("order", "marking", "marked"),
    *(f"order: intake to {place}" for place in ("recurrence", "coefficients", "marked", "output")),
)
_AMPLITUDES = _buffer("amplitudes", "exponential", "exponential", "normaliser")

CORE_PROOFS = (
    Proof("control", ("control",), ("[BR]: *",), (), ("[BR]: *",)),
    Proof("replies", ("egress",), ("replies: *",), (), ("replies: *",)),
    Proof(
        "intake",
        ("intake", "egress", "row_credits"),
        ("intake: *", "into logits: *", "delay to logits: *", "order: claim to intake"),
        ("row_credits: no credit is returned twice",),
        ("tiles: a row *",),
    ),
    _unit("maximum", "intake", "maximum", assumes=("intake: a record *",)),
    *_buffer("logits", "intake", "intake", "maximum", "intake: a record *"),
    _path("logits", "exponential", "amplitudes"),
    _unit("exponential", "logits", "exponential", "energy"),
    _unit("normaliser", "energy", "normaliser"),
    Proof(
        "dividers",
        ("share", "share_divider", "coefficients", "coefficients_divider"),
        ("dividers: *", "* divider: *"),
        ("*: its divider *",),
        ("dividers: *",),
        induction=40,
    ),
    Proof(
        "early-rows",
        (),
        ("order: exponential to normaliser",),
        (*_links("order", "exponential", "energy", "normaliser"), "fit: exponential to normaliser"),
        ("drain: exponential to normaliser",),
    ),
    *_AMPLITUDES,
    Proof(
        "length", ("amplitudes", "marking"), ("length: *",), _AMPLITUDES[0].assumes, (), bound=20
    ),
    _path("amplitudes", "marking", "marked"),
    _unit("marking", "amplitudes", "marking", "totals"),
    _unit("share", "totals", "share", proves=("share[:.]*",), assumes=("share divider: *",)),
    _unit("recurrence", "share", "recurrence"),
    _unit(
        "coefficients",
        "recurrence",
        "coefficients",
        proves=("coefficients[:.]*",),
        assumes=("coefficients divider: *",),
    )._replace(bound=32),
    Proof(
        "late-rows",
        (),
        ("order: settled to coefficients", "fit: settled to coefficients"),
        (
            *_links("order", "marking", "totals", "share", "recurrence", "coefficients"),
            "fit: marking to marked",
            "order: coefficients to marked",
        ),
        ("drain: settled to coefficients",),
    ),
    *_buffer("marked", "marking", "settled", "coefficients", "length: *"),
    _unit("output", "marked", "output"),
    Proof(
        "claims",
        ("row_credits",),
        ("fit: claim to output",),
        ("order: claim to output", "intake: a row is claimed *"),
        ("drain: claim to output",),
    ),
    Proof(
        "rows",
        (),
        ("sum: *", "fit: claim to intake", "fit: [!cs]*", "fit: share *", "fit: coeff*", *_SPANS),
        ("order: [!s]*", "order: share *", "fit: claim to output"),
        ("drain: intake to output",),
        induction=3,
    ),
    Proof(
        "row-credits",
        ("row_credits",),
        ("row_credits: *",),
        ("order: claim to output", "intake: a row is claimed *"),
        (),
    ),
    Proof(
        "end-in-table",
        ("coefficients",),
        ("tile end: * coefficients",),
        (
            "intake: rows are *",
            "coefficients divider: *",
            "order: intake to recurrence",
            "fit: intake to coefficients",
        ),
        (),
        bound=32,
    ),
    Proof(
        "end-in-buffer",
        ("marked",),
        ("tile end: * marked",),
        ("tile end: * coefficients", "order: intake to coefficients", "fit: intake to marked"),
        (),
    ),
    Proof(
        "end-in-pass",
        ("output",),
        ("tile end: * output",),
        ("tile end: * marked", "order: intake to marked", "fit: intake to output"),
        ("tiles: a reply ends",),
        bound=24,
    ),
    Proof(
        "tiles",
        ("intake", "egress", "row_credits"),
        ("egress: *owed*",),
        ("order: intake to output", "fit: intake to output", "tile end: * output"),
        ("tiles: a reply ends",),
    ),
    Proof("outflow", ("marked", "output"), ("outflow: *",), (), ("queue: *",), induction=16),
    Proof(
        "queue",
        ("egress",),
        ("egress: the output queue *",),
        ("outflow: stops *",),
        ("queue: *",),
        induction=20,
    ),
)

_ADDRESSES = ("address: *", "masters.guard: *")
_IDLE = ("idle: *", "masters: *")

ENGINE_PROOFS = (
    Proof("engine-control", ("control",), ("[BR]: *", "window: *"), (), ("window: *",)),
    Proof("engine-replies", ("replies",), ("replies: *",), (), ("replies: *",)),
    Proof("engine-masters", ("masters",), ("A[RW]*", "W: *"), (), ("A[RW]*", "W: *")),
    Proof("engine-idle", ("masters",), ("counts: *", *_IDLE), (), ("idle: *",), induction=4),
    Proof(
        "engine-tiles",
        ("intake", "replies"),
        ("tiles: *", "still: *"),
        ("idle: *", "window: *"),
        ("tiles: *",),
    ),
    Proof(
        "engine-window",
        ("masters",),
        _ADDRESSES,
        (*_IDLE, "still: *"),
        ("address: *",),
        induction=2,
    ),
    Proof("engine-beats", ("intake", "replies"), ("beats: *",), (), ("beats: *",)),
    Proof("engine-data", ("masters",), ("data: *",), ("beats: *",), (), bound=16),
)

PROOFS = CORE_PROOFS + ENGINE_PROOFS
