"""Decides what a step reads, and in which order. It runs ahead of the blocks that use it."""

from typing import Any

from amaranth import C, Cat, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.wiring import In, Out

from qiattn.engine.formats import WIDTHS
from qiattn.engine.layout import BEAT, FIRST_TOKEN_SLOT, Layout
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import GROUPS, LANES, PAGES, Kind, is_zero
from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import flow, register
from qiattn_hw.flow.stage import offer, record, staged

_WANTED = StructLayout(
    {
        "kind": layouts.TAG["kind"].shape,
        "token": layouts.TOKEN,
        "head": layouts.STEP["last_head"].shape,
    }
)
_LOCATED = StructLayout(
    {
        "wanted": _WANTED,
        "head_at": layouts.BEAT_ADDRESS_BITS,
        "page_at": layouts.STEP["head_beats"].shape,
        "within": 12,
    }
)


def by_width(row_beats: Any, size: Any) -> Any:
    """A size in the layout, in beats. ``size`` gives it in bytes for a layout."""
    beats: Any = 0
    for width in WIDTHS:
        beats = Mux(row_beats == width // BEAT, size(Layout(width)) // BEAT, beats)
    return beats


class Planner(wiring.Component):
    """For each head: the sure keys, the summaries, the fetched keys, and the values and means.

    Only the last two wait for anything, so a head's first reads overlap the last head's work.

    Members:
        step: its sizes.
        start: begin with the first head.
        fetched: every group's fetched tokens, in order, for one head after another.
        reads: a record each.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "step": In(layouts.STEP),
                "start": In(1),
                "fetched": In(flow(layouts.FETCHED)),
                "reads": Out(stream.Signature(layouts.READ)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        newest, item, want = self.step.newest, Signal(_WANTED), Signal()
        wanted = stream.Signature(_WANTED).create()
        taken = offer(m, wanted, item, want)
        head, token = Signal.like(item.head), Signal(layouts.TOKEN)
        walk = _Walk(m, self.fetched, newest.page, taken)
        m.d.comb += [item.head.eq(head), item.token.eq(token)]

        with m.FSM():
            with m.State("idle"), m.If(self.start):
                m.next = "sure keys"
            with m.State("sure keys"):
                m.d.comb += [want.eq(1), item.kind.eq(Kind.SURE_KEY), walk.forget.eq(1)]
                with m.If(taken & (token.as_value() == newest.as_value())):
                    m.d.sync += token.eq(0)
                    m.next = "summaries"
                with m.Elif(taken & is_zero(token) & newest.page.any()):
                    m.d.sync += token.page.eq(newest.page)
                with m.Elif(taken):
                    m.d.sync += token.eq(token.as_value() + 1)
            with m.State("summaries"):
                m.d.comb += [want.eq(token.page != newest.page), item.kind.eq(Kind.STEPS)]
                m.d.sync += token.page.eq(token.page + taken)
                with m.If(~want):
                    m.next = "keys"
            with m.State("keys"):
                m.d.comb += [walk.going.eq(1), want.eq(walk.found), item.token.eq(walk.token)]
                m.d.comb += item.kind.eq(Kind.KEY)
                with m.If(walk.done):
                    m.next = "values"
            with m.State("values"):
                m.d.comb += [walk.going.eq(1), want.eq(walk.found), item.token.eq(walk.token)]
                m.d.comb += item.kind.eq(Mux(walk.at_mean, Kind.MEAN, Kind.VALUE))
                m.d.comb += walk.of_values.eq(1)
                with m.If(walk.done):
                    m.d.sync += [head.eq(head + 1), token.eq(0)]
                    with m.If(head == self.step.last_head):
                        m.next = "idle"
                    with m.Else():
                        m.next = "sure keys"
        wiring.connect(m, self._located(m, wanted), wiring.flipped(self.reads))
        return m

    def _located(self, m: Module, wanted: Any) -> Any:
        """Where each record is, by :class:`qiattn.engine.layout.Layout`."""
        step, kind, token = self.step, wanted.p.kind, wanted.p.token

        def size(of: Any) -> Any:
            return register(m, by_width(step.row_beats, of))

        def row(number: Any) -> Any:
            return Mux(narrow, number << 2, number << 3)

        narrow = register(m, step.row_beats == min(WIDTHS) // BEAT)
        place, within = Cat(token.lane, token.group), Signal(_LOCATED["within"].shape)
        summary_at, mean_at = size(lambda each: each.summary_at), size(lambda each: each.mean_at)
        with m.Switch(kind):
            with m.Case(Kind.SURE_KEY):
                m.d.comb += within.eq(row(Mux(is_zero(token), FIRST_TOKEN_SLOT, place)) << 1)
            with m.Case(Kind.KEY, Kind.VALUE):
                m.d.comb += within.eq(row(Cat(place, kind == Kind.KEY)))
            with m.Case(Kind.STEPS):
                m.d.comb += within.eq(summary_at)
            with m.Default():
                m.d.comb += within.eq(mean_at)
        parts = {
            "head_at": wanted.p.head * register(m, step.head_beats),
            "page_at": token.page * size(lambda layout: layout.page_bytes),
        }
        located = staged(m, wanted, record(m, _LOCATED, wanted=wanted.p, within=within, **parts))

        p, placed = located.p, Signal(_LOCATED)
        page_at = p.page_at + size(lambda layout: layout.sure_bytes)
        m.d.comb += [
            placed.eq(p),
            placed.head_at.eq(p.head_at + p.within),
            placed.page_at.eq(Mux(p.wanted.kind == Kind.SURE_KEY, 0, page_at)),
        ]
        summed = staged(m, located, placed)

        kind = summed.p.wanted.kind
        bare, coded = (
            size(lambda layout, codes=codes: layout.summary_bytes(with_codes=codes))
            for codes in (False, True)
        )
        rows = step.row_beats << (kind == Kind.SURE_KEY)
        beats = Mux(kind == Kind.STEPS, Mux(step.dense, bare, coded), rows)
        extent = record(m, layouts.EXTENT, offset=summed.p.head_at + summed.p.page_at, beats=beats)
        read = record(m, layouts.READ, extent=extent, kind=kind, token=summed.p.wanted.token)
        return staged(m, summed, read)


class _Walk:
    """Keeps which tokens are fetched, and lists them, as far as they are known.

    The walk for keys leaves out the sure tokens. That for values has each coded page's mean after
    its tokens. A group takes a cycle, and each token in it one or two more.

    Attributes:
        forget, going, of_values: inputs. ``forget`` prepares for another head.
        found, token, at_mean: the next item, until it is ``taken``.
        done: the walk has ended, and the next will start from the beginning.
    """

    def __init__(self, m: Module, fetched: Any, coded_pages: Any, taken: Any) -> None:
        self.forget, self.going, self.of_values = Signal(), Signal(), Signal()
        known, next_group = Signal(range(PAGES * GROUPS + 1)), Signal(range(PAGES * GROUPS + 1))
        m.d.sync += known.eq(Mux(self.forget, 0, known + fetched.valid))

        # The mean is one more bit, after those of a page's last group.
        bits, self.token = Signal(LANES + 1), Signal(layouts.TOKEN)
        self.found, self.at_mean = bits.any(), ~bits[:LANES].any()
        pages = next_group[(GROUPS - 1).bit_length() :]
        at_end = Mux(self.of_values, pages > coded_pages, pages == coded_pages)
        reading, is_read = self.going & ~at_end & (next_group != known), Signal()
        mask = ram(
            m,
            fetched.p.mask,
            depth=PAGES * GROUPS,
            style="block",
            write=fetched.valid,
            write_at=Cat(fetched.p.group, fetched.p.page),
            read_at=next_group,
            read=~self.found,
        )
        read_group = layouts.TOKEN(Cat(C(0, 3), register(m, next_group[:-1], enable=~self.found)))
        group = register(m, read_group, enable=~self.found)
        has_mean = self.of_values & read_group.group.all() & (read_group.page != coded_pages)
        first_bit = mask[0] & (self.of_values | ~is_zero(read_group))
        with m.If(~self.found):
            m.d.sync += [
                is_read.eq(reading),
                next_group.eq(next_group + reading),
                bits.eq(Mux(is_read, Cat(first_bit, mask[1:], has_mean), 0)),
            ]
        with m.Elif(taken):
            m.d.sync += bits.eq(bits & bits - 1)
        m.d.comb += Value.cast(self.token).eq(group)
        for lane in reversed(range(LANES)):
            with m.If(bits[lane]):
                m.d.comb += self.token.lane.eq(lane)

        self.done = Signal()
        m.d.sync += self.done.eq(self.going & at_end & ~is_read & ~self.found & ~self.done)
        with m.If(self.done):
            m.d.sync += next_group.eq(0)
