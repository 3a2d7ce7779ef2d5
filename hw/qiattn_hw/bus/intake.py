"""The input stream: from packets to checked rows."""

import enum
from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn import tile
from qiattn.formats import COUNT_BITS, HALF_BITS, HALF_NEG_INF
from qiattn.settings import Settings, StopRule
from qiattn.tile import Fault
from qiattn_hw import layouts
from qiattn_hw.bus.axi import tile_stream
from qiattn_hw.flow.pipeline import delay_flag, flow, register
from qiattn_hw.sizes import Sizes


class _State(enum.IntEnum):
    HEADER = 0
    CHECK = 1
    LENGTH = 2
    ROW = 3
    REPORT = 4
    DROP = 5


class Intake(wiring.Component):
    """Parses tiles. Whatever it is sent, each tile that it opens ends in a row marked as last.

    A fault within a row cuts that row short. A fault elsewhere adds a masked row to report it.
    The rest of a faulty packet is dropped. When it is unknown whether there is a rest (TLAST was
    missing, or a soft reset came), a next beat that begins with the magic word is a new tile.

    Members:
        packets: the AXI4-Stream input.
        abort: forget the tile in hand, and take nothing while this is high.
        beat_room, claim_beat, row_room, claim_row: credits.
        opened: a tile has begun.
        lengths: each row's, as it begins.
        logits: the rows, with padding, NaN and +inf turned into -inf.
        rows: what else is known of each row, after its last beat.
    """

    def __init__(self, *, sizes: Sizes) -> None:
        self.sizes, self.geometry = sizes, sizes.geometry
        super().__init__(
            {
                "packets": In(tile_stream(self.geometry.lanes)),
                "abort": In(1),
                "beat_room": In(1),
                "claim_beat": Out(1),
                "row_room": In(1),
                "claim_row": Out(1),
                "opened": Out(1),
                "lengths": Out(flow(COUNT_BITS)),
                "logits": Out(flow(layouts.beat(HALF_BITS, self.geometry.lanes))),
                "rows": Out(flow(layouts.row(sizes.rows_in_flight))),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        lanes, packets = self.geometry.lanes, self.packets
        word, tlast = packets.p.lanes[0], packets.p.last
        taken = packets.valid & packets.ready

        header = Signal(layouts.HEADER, reset_less=True)
        header_beat = Signal(range(tile.HEADER_WORDS // lanes))
        row_number = Signal.like(header.rows, reset_less=True)
        last_row = register(m, row_number == header.rows)
        # The last beat's last lane, and the beats to come less two: its sign marks the last.
        last_lane = Signal(range(lanes), reset_less=True)
        countdown = Signal(range(-1, self.sizes.buffer_beats), reset_less=True)
        row_ends = countdown[-1]
        kept = Signal(lanes)

        fault = Signal(Fault)
        in_packet, maybe_rest, ends_tile = Signal(), Signal(), Signal()
        state = Signal(_State)

        def go(target: _State, because: Fault = Fault.NONE) -> None:
            m.d.sync += [state.eq(target), fault.eq(because)]

        with m.If(self.abort):
            go(_State.HEADER)
            m.d.sync += [header_beat.eq(0), maybe_rest.eq(in_packet)]

        with m.Elif(state == _State.HEADER):
            m.d.comb += packets.ready.eq(1)
            is_rest = maybe_rest & (word != tile.MAGIC)
            with m.If(packets.valid):
                m.d.comb += self.opened.eq((header_beat == 0) & ~is_rest)
                m.d.sync += [
                    header_beat.eq(Mux(tlast | is_rest, 0, header_beat + 1)),
                    maybe_rest.eq(0),
                ]
                with m.If(is_rest & ~tlast):
                    go(_State.DROP)
                with m.Elif(~is_rest & tlast):
                    go(_State.REPORT, Fault.EARLY_END)
                with m.Elif(~is_rest & header_beat.all()):
                    go(_State.CHECK)

        with m.Elif(state == _State.CHECK):
            with m.If(self._is_valid(header)):
                go(_State.LENGTH)
            with m.Else():
                go(_State.REPORT, Fault.BAD_HEADER)

        with m.Elif(state == _State.LENGTH):
            m.d.comb += packets.ready.eq(self.row_room)
            with m.If(packets.valid & self.row_room):
                with m.If((word == 0) | (word > self.geometry.max_row)):
                    go(_State.REPORT, Fault.BAD_LENGTH)
                with m.Elif(tlast):
                    go(_State.REPORT, Fault.EARLY_END)
                with m.Else():
                    go(_State.ROW)

        with m.Elif(state == _State.ROW):
            m.d.comb += [packets.ready.eq(self.beat_room), ends_tile.eq(tlast | last_row)]
            with m.If(packets.valid & self.beat_room):
                m.d.comb += [self.claim_beat.eq(1), self.claim_row.eq(row_ends | tlast)]
                with m.If(tlast & row_ends & last_row):
                    go(_State.HEADER)
                with m.Elif(tlast):
                    go(_State.HEADER, Fault.EARLY_END)
                with m.Elif(row_ends & last_row):
                    go(_State.HEADER, Fault.MISSING_END)
                    m.d.sync += maybe_rest.eq(1)
                with m.Elif(row_ends):
                    go(_State.LENGTH)

        with m.Elif(state == _State.REPORT):
            m.d.comb += ends_tile.eq(1)
            with m.If(self.beat_room & self.row_room):
                m.d.comb += [self.claim_beat.eq(1), self.claim_row.eq(1)]
                m.d.sync += state.eq(Mux(in_packet, _State.DROP, _State.HEADER))

        with m.Else():
            m.d.comb += packets.ready.eq(1)
            with m.If(packets.valid & tlast):
                go(_State.HEADER)

        with m.If(taken):
            m.d.sync += in_packet.eq(~tlast)
        with m.If(state == _State.HEADER):
            m.d.sync += row_number.eq(1)
            # Loading until a beat is valid keeps TVALID out of this wide enable.
            slot = header.as_value().word_select(header_beat, lanes * HALF_BITS)
            m.d.sync += slot.eq(packets.p.lanes)
        with m.Elif(self.claim_row):
            m.d.sync += row_number.eq(row_number + 1)
        with m.If(state == _State.LENGTH):
            m.d.sync += Cat(last_lane, countdown).eq(word - 1 - lanes)
        with m.Elif(self.claim_beat):
            m.d.sync += countdown.eq(countdown - 1)
        with m.If(state == _State.ROW):
            later = (~row_ends | (lane <= last_lane) for lane in range(1, lanes))
            m.d.comb += kept.eq(Cat(1, *later))

        m.d.comb += [
            self.lengths.valid.eq(
                delay_flag(m, taken & (state == _State.LENGTH)) & (state == _State.ROW)
            ),
            self.lengths.p.eq(register(m, word)),
            self.rows.p.fault.eq(fault),
            self.rows.p.ends_tile.eq(register(m, ends_tile)),
            *(self.rows.p[name].eq(header[name]) for name in Settings._fields),
        ]
        self._emit(m, kept)
        return m

    def _is_valid(self, header: Any) -> Any:
        return (
            (header.magic == tile.MAGIC)
            & (header.version == tile.VERSION)
            & (header.kind == tile.KIND_ROWS)
            & (header.lanes == self.geometry.lanes)
            & header.rows.any()
            & header.rule.matches(*StopRule)
            & ((header.steps == 0) if self.geometry.softmax_only else 1)
        )

    def _emit(self, m: Module, kept: Any) -> None:
        """Register the claimed beat, and follow it with the row's record if it is the last."""
        bad = []
        for word, out, keep in zip(self.packets.p.lanes, self.logits.p.lanes, kept, strict=True):
            special = layouts.HALF(word).exponent.all()
            bad.append(keep & special & (word != HALF_NEG_INF))
            m.d.comb += out.eq(register(m, Mux(keep & ~special, word, HALF_NEG_INF)))
        row = self.rows.p
        m.d.comb += [
            self.logits.valid.eq(delay_flag(m, self.claim_beat)),
            self.logits.p.last.eq(self.rows.valid),
            self.rows.valid.eq(delay_flag(m, self.claim_row)),
        ]
        index, bad_logit, mid_tile = Signal(len(row.index)), Signal(), Signal()
        bad_beat = self.logits.valid & register(m, Cat(bad)).any()
        with m.If(self.abort):
            m.d.sync += [index.eq(0), bad_logit.eq(0), mid_tile.eq(0)]
        with m.Elif(self.rows.valid):
            m.d.sync += [index.eq(index + 1), bad_logit.eq(0), mid_tile.eq(~row.ends_tile)]
        with m.Elif(bad_beat):
            m.d.sync += bad_logit.eq(1)
        m.d.comb += [
            row.index.eq(index),
            row.bad_logit.eq(bad_logit | bad_beat),
            row.opens_tile.eq(~mid_tile),
        ]
