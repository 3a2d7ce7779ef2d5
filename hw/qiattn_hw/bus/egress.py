"""The output stream: from rows to packets."""

from amaranth import Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn import tile
from qiattn.formats import HALF_BITS
from qiattn_hw import layouts
from qiattn_hw.bus.axi import tile_stream
from qiattn_hw.flow.checks import check
from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import count, delay_flag, flow, register

# Room is withdrawn at half full. The other half takes the beats already in the output pass.
_FIFO_DEPTH = 32


class Egress(wiring.Component):
    """Queues the replies. A soft reset leaves it running, to end each reply that is open.

    Parameters:
        lanes: words in a beat.
        rows_in_flight: the most rows that may be in the datapath at once.

    Members:
        probs, row_end: from the output pass.
        room: the output pass may start another beat.
        opened: the intake has begun a tile, which is owed a reply.
        abort: the datapath is being reset.
        closing: aborted replies are still being ended.
        statuses: every status, as it joins the queue.
        busy: a reply is owed, or has not yet left.
        packets: the AXI4-Stream output.
    """

    def __init__(self, *, lanes: int, rows_in_flight: int) -> None:
        self.rows_in_flight = rows_in_flight
        super().__init__(
            {
                "probs": In(flow(layouts.beat(HALF_BITS, lanes))),
                "row_end": In(flow(layouts.ROW_END)),
                "room": Out(1),
                "opened": In(1),
                "abort": In(1),
                "closing": Out(1),
                "statuses": Out(flow(layouts.STATUS)),
                "busy": Out(1),
                "packets": Out(tile_stream(lanes)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # Each owed reply has a row in the core, but for the one whose header is coming in.
        owed = Signal(range(self.rows_in_flight + 2))
        closes = self.closing & owed.any() & self.room
        ends = closes | (self.row_end.valid & self.row_end.p.ends_tile)
        m.d.sync += [
            owed.eq(owed + self.opened - ends),
            self.closing.eq(self.abort | (self.closing & owed.any())),
        ]

        beat = Signal(self.packets.p.shape())
        aborted = tile.STATUS.encode(fault=tile.Fault.ABORTED)
        status = Mux(self.row_end.valid, self.row_end.p.status, aborted)
        first, *others = self.probs.p.lanes
        m.d.comb += [
            beat.lanes[0].eq(register(m, Mux(self.probs.valid, first, status))),
            *(
                lane.eq(register(m, prob, keep_if=self.probs.valid))
                for lane, prob in zip(beat.lanes[1:], others, strict=True)
            ),
            beat.last.eq(register(m, ends)),
            self.statuses.valid.eq(delay_flag(m, self.row_end.valid | closes)),
            self.statuses.p.eq(beat.lanes[0]),
        ]

        push, pop = delay_flag(m, self.probs.valid | self.row_end.valid | closes), Signal()
        pointer_bits = _FIFO_DEPTH.bit_length()
        pushed, popped = count(m, push, pointer_bits), count(m, pop, pointer_bits)
        level = (pushed - popped)[:pointer_bits]
        queued, advance = pushed != popped, self.packets.ready | ~self.packets.valid
        head = ram(
            m,
            beat,
            depth=_FIFO_DEPTH,
            style="distributed",
            write=push,
            write_at=pushed,
            read_at=popped,
            read=advance,
        )
        with m.If(advance):
            m.d.sync += self.packets.valid.eq(queued)
        m.d.sync += self.room.eq(level[-2:] == 0)
        m.d.comb += [
            pop.eq(queued & advance),
            self.packets.p.eq(head),
            self.busy.eq(owed.any() | push | queued | self.packets.valid),
        ]

        check(m, platform, ~push | (level < _FIFO_DEPTH), "the output queue does not overflow")
        check(m, platform, level <= _FIFO_DEPTH, "the output queue does not underflow")
        check(m, platform, owed.any() | ~ends, "only a reply that is owed is ended")
        check(m, platform, owed <= self.rows_in_flight + 1, "the count of owed replies fits")
        return m
