"""Reads a request: checks its header, passes on its writes, and hands out its queries."""

from typing import Any

from amaranth import C, Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.data import ArrayLayout, StructLayout
from amaranth.lib.wiring import In, Out

from qiattn import tile
from qiattn.engine import formats as f
from qiattn.engine import tiles
from qiattn.engine.layout import BEAT, BLOCK
from qiattn.engine.tiles import Fault, Kind
from qiattn.formats import HALF_BITS
from qiattn.search import PAGE
from qiattn_hw.arithmetic.multiply import MULTIPLY_LATENCY, multiply_add
from qiattn_hw.bus.axi import tile_stream
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BEAT_BITS, BLOCK_BEATS
from qiattn_hw.engine.memory.planner import by_width
from qiattn_hw.flow.pipeline import flow, register
from qiattn_hw.flow.stage import record
from qiattn_hw.flow.timeline import Moment, Timeline, drive

_HALVES = StructLayout(
    {
        **{name: layouts.QUERY[name].shape for name in ("head", "part", "half")},
        "channels": ArrayLayout(HALF_BITS, tiles.LANES),
    }
)

#: From the intake to the datapath. ``start`` or ``load`` comes once all writes have been answered.
#: When the datapath ``wants_queries``, it gets a group's settings and halves, and then ``loaded``.
WORK = wiring.Signature(
    {
        "step": Out(layouts.STEP),
        "start": Out(1),
        "load": Out(flow(layouts.EXTENT)),
        "wants_queries": In(1),
        "settings": Out(flow(layouts.HEAD_SETTINGS)),
        "halves": Out(flow(_HALVES)),
        "loaded": Out(1),
    }
)

_BEAT_SHIFT, _BLOCK_SHIFT = (BEAT - 1).bit_length(), (BLOCK - 1).bit_length()
# The header's checks take two cycles, and a head's size this many.
_CHECK_CYCLES = 1 + MULTIPLY_LATENCY


class Intake(wiring.Component):
    """One tile at a time. After a fault it drops the rest of the packet.

    Members:
        packets: AXI4-Stream.
        may_open, opened: whether a tile may begin, and that one has.
        stop: the tile is over. Held for some cycles.
        doubt_packet: a soft reset, after which the rest of the packet may never come. The next beat
            then begins a tile if it looks like a header.
        cache: from the header.
        bursts, write_beats, memory_idle: to and from the masters.
        work: for the datapath.
        stored: all of a store's writes have been answered.
        fault: not 0 for a cycle, if the request is at fault.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "packets": In(tile_stream(tiles.LANES)),
                "may_open": In(1),
                "opened": Out(1),
                "stop": In(1),
                "doubt_packet": In(1),
                "cache": Out(layouts.CACHE),
                "bursts": Out(stream.Signature(layouts.BURST)),
                "write_beats": Out(stream.Signature(BEAT_BITS)),
                "memory_idle": In(1),
                "work": Out(WORK),
                "stored": Out(1),
                "fault": Out(layouts.FAULT_BITS),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        packets, work, step = self.packets, self.work, self.work.step
        held, wanted = Signal(), Signal()
        taken = held & wanted
        m.d.comb += packets.ready.eq(~held | wanted)
        with m.If(packets.ready):
            m.d.sync += held.eq(packets.valid)
        # What is not valid may be X in a simulator, and would spread from here to the addresses.
        arrives = packets.valid & packets.ready
        beat = register(m, packets.p.lanes.as_value(), enable=arrives)
        tlast = register(m, packets.p.last, enable=arrives)
        # A write's data can be anything, so the magic number alone would be too weak a sign.
        offered = layouts.HEADER(Cat(packets.p.lanes, C(0, BEAT_BITS)))
        looks_like_header = register(m, _is_ours(offered), enable=arrives)

        header = Signal(layouts.HEADER, reset_less=True)
        header_fault = self._decode(m, header)
        is_step, is_load = (register(m, header.kind == kind) for kind in (Kind.STEP, Kind.LOAD))
        descriptor, burst = layouts.DESCRIPTOR(beat), self.bursts.p
        writes_left, left = Signal.like(header.writes), Signal(range(2 * BLOCK_BEATS + 1))
        head, query = Signal.like(step.last_head), Signal(layouts.HEAD)
        # Whether a packet has begun and not ended, and whether that is in doubt.
        in_packet, in_doubt = Signal(), Signal()
        # The held beat came before a soft reset, so it does not show that the sender still runs.
        is_stale = Signal()
        is_settings, is_halves = Signal(), Signal()
        last_half = register(m, 2 * step.row_beats - 1)

        with m.If(taken):
            m.d.sync += [in_packet.eq(~tlast), in_doubt.eq(is_stale), is_stale.eq(0)]
        with m.If(self.bursts.ready):
            m.d.sync += self.bursts.valid.eq(0)
        m.d.sync += [pulse.eq(0) for pulse in (self.fault, self.stored, work.start, work.loaded)]
        m.d.sync += work.load.valid.eq(0)
        m.d.comb += self.write_beats.p.eq(beat)

        def fail(fault: Any) -> None:
            m.d.sync += self.fault.eq(fault)
            m.next = "between tiles"

        def check_end(is_final: Any = 0) -> None:
            """Comes last in a state, so that it overrides what the state would do."""
            with m.If(taken & (tlast != is_final)):
                fail(Mux(tlast, Fault.EARLY_END, Fault.MISSING_END))
                m.d.sync += in_doubt.eq(~tlast)
            with m.If(self.stop):
                m.next = "between tiles"

        with m.FSM():
            with m.State("between tiles"):
                begins = ~in_packet | in_doubt & looks_like_header
                m.d.comb += [wanted.eq(~begins | self.may_open), self.opened.eq(taken & begins)]
                with m.If(self.opened):
                    m.d.sync += header.as_value()[:BEAT_BITS].eq(beat)
                    m.next = "header"
                    with m.If(is_stale | self.doubt_packet):
                        fail(Fault.ABORTED)
                    check_end()
            with m.State("header"):
                m.d.comb += wanted.eq(1)
                m.d.sync += [header.as_value()[BEAT_BITS:].eq(beat), left.eq(_CHECK_CYCLES)]
                with m.If(taken):
                    m.next = "check"
                check_end()
            with m.State("check"):
                m.d.sync += [left.eq(left - 1), writes_left.eq(header.writes), head.eq(0)]
                with m.If((left == 0) & header_fault.any()):
                    fail(header_fault)
                with m.Elif((left == 0) & (is_load | header.writes.any())):
                    m.next = "descriptor"
                with m.Elif(left == 0):
                    m.next = "written"
                check_end()
            with m.State("descriptor"):
                m.d.comb += wanted.eq(~self.bursts.valid)
                offset, beats = descriptor.offset[_BEAT_SHIFT:], descriptor.beats
                misaligned = Mux(
                    is_load,
                    offset[: _BLOCK_SHIFT - _BEAT_SHIFT].any() | (beats % BLOCK_BEATS).any(),
                    beats > BLOCK_BEATS,
                )
                with m.If(taken):
                    m.d.sync += [burst.offset.eq(offset), burst.beats.eq(beats), burst.write.eq(1)]
                    m.d.sync += [work.load.p.offset.eq(offset), work.load.p.beats.eq(beats)]
                    m.d.sync += [left.eq(beats), writes_left.eq(writes_left - 1)]
                    with m.If(misaligned | descriptor.offset[:_BEAT_SHIFT].any() | ~beats.any()):
                        fail(Fault.BAD_HEADER)
                    with m.Elif(is_load):
                        m.d.sync += work.load.valid.eq(tlast)
                        m.next = "between tiles"
                    with m.Else():
                        m.next = "write"
                check_end(is_load)
            with m.State("write"):
                m.d.comb += [wanted.eq(self.write_beats.ready), self.write_beats.valid.eq(held)]
                is_final = (left == 1) & ~writes_left.any() & ~is_step
                with m.If(taken):
                    m.d.sync += left.eq(left - 1)
                with m.If(taken & (left == 1)):
                    m.d.sync += self.bursts.valid.eq(tlast == is_final)
                    with m.If(writes_left.any()):
                        m.next = "descriptor"
                    with m.Else():
                        m.next = "written"
                check_end(is_final)
            with m.State("written"):
                with m.If(self.memory_idle & ~self.bursts.valid):
                    m.d.sync += [work.start.eq(is_step), self.stored.eq(~is_step), query.eq(0)]
                    with m.If(is_step):
                        m.next = "settings"
                    with m.Else():
                        m.next = "between tiles"
                check_end()
            with m.State("settings"):
                m.d.comb += [wanted.eq(work.wants_queries & ~work.loaded), is_settings.eq(taken)]
                m.d.sync += left.eq(0)
                with m.If(taken):
                    m.next = "halves"
                check_end()
            with m.State("halves"):
                m.d.comb += [wanted.eq(1), is_halves.eq(taken)]
                ends_query = left == last_half
                ends_group = ends_query & (query.as_value() == step.last_query.as_value())
                is_final = ends_group & (head == step.last_head)
                m.d.sync += left.eq(left + taken)
                with m.If(taken & ends_query):
                    m.d.sync += query.eq(Mux(ends_group, 0, query.as_value() + 1))
                    m.d.sync += [head.eq(head + ends_group), work.loaded.eq(ends_group)]
                    with m.If(is_final):
                        m.next = "between tiles"
                    with m.Else():
                        m.next = "settings"
                check_end(is_final)
        with m.If(self.stop):
            m.d.sync += self.bursts.valid.eq(0)
        with m.If(self.doubt_packet & held & ~wanted):
            m.d.sync += is_stale.eq(1)
        with m.Elif(self.doubt_packet):
            m.d.sync += in_doubt.eq(1)

        settings = record(m, layouts.HEAD_SETTINGS, head=query, settings=beat)
        halves = record(m, _HALVES, head=query, part=left[1:], half=left[0], channels=beat)
        drive(m, work.settings, Timeline(m, Moment(is_settings, settings))[1])
        drive(m, work.halves, Timeline(m, Moment(is_halves, halves))[1])
        return m

    def _decode(self, m: Module, header: Any) -> Any:
        """Describe the cache and the step. Gives the header's fault, two cycles later."""
        step, row_beats = self.work.step, header.width[_BEAT_SHIFT:]
        page_beats = by_width(row_beats, lambda layout: layout.page_bytes)
        sure_beats = register(m, by_width(row_beats, lambda layout: layout.sure_bytes))
        pages = (header.capacity + PAGE - 1)[(PAGE - 1).bit_length() :]
        m.d.comb += [
            self.cache.base.eq(header.base[_BLOCK_SHIFT:]),
            self.cache.size.eq(header.size[_BLOCK_SHIFT:]),
            step.newest.eq(register(m, header.tokens - 1)),
            step.dense.eq(header.dense),
            step.fetch_gap.eq(header.fetch_gap),
            step.row_beats.eq(row_beats),
            step.last_query.eq(register(m, header.group - 1)),
            step.last_head.eq(register(m, header.heads - 1)),
            step.head_beats.eq(multiply_add(m, page_beats, pages, sure_beats)),
        ]

        is_step = header.kind == Kind.STEP
        rules = [
            _is_ours(header),
            header.kind.matches(*Kind),
            is_step | (header.writes.any() == (header.kind == Kind.STORE)),
            header.width.matches(*f.WIDTHS),
            header.capacity <= f.MOST_TOKENS,
            ~Cat(header.base[:_BLOCK_SHIFT], header.size[:_BLOCK_SHIFT]).any(),
            ~is_step | header.tokens.any() & header.heads.any(),
            ~is_step | header.group.any() & (header.group <= f.MOST_GROUP),
        ]
        is_valid = register(m, Cat(rules)).all()
        is_full = register(m, header.tokens > header.capacity)
        return register(m, Mux(is_valid, Mux(is_full, Fault.CACHE_FULL, 0), Fault.BAD_HEADER))


def _is_ours(header: Any) -> Any:
    """Whether the fields that are the same in every header are right."""
    is_known = (header.magic == tile.MAGIC) & (header.version == tile.VERSION)
    return is_known & (header.lanes == tiles.LANES)
