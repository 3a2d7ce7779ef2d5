"""Turns records into operations, one in each cycle and with no gap between records."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BLOCK_BEATS, CHANNELS, GROUPS, RING_SLOTS, Kind, Pass, is_zero
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, register
from qiattn_hw.flow.stage import record
from qiattn_hw.flow.timeline import Moment, Timeline, drive

_WITHIN_BITS = (BLOCK_BEATS - 1).bit_length()
_CHANNEL_BITS = (CHANNELS - 1).bit_length()


class Sequencer(wiring.Component):
    """A row is a run in each round. A summary is its steps, then its origin and codes likewise.

    A value's weight is looked up first, so every operation waits that long before it sets out.

    Parameters:
        wait: the cycles from a run's first scan to its first operation.

    Members:
        step: its sizes.
        records: from the ring.
        keys_open, values_open, reply_room: whether records of each sort may be started.
        weighings: the scans that give the weights. A mean's mask is still to be narrowed.
        copying: a beat of a load has set out.
        address, operations: a beat in the ring, and what to do with it.
        freed: for the ring.
        keys_done: as late as an operation: only values are left for this head.
    """

    def __init__(self, *, wait: int) -> None:
        self.wait = wait
        super().__init__(
            {
                "step": In(layouts.STEP),
                "records": In(stream.Signature(layouts.RECORD)),
                "keys_open": In(1),
                "values_open": In(1),
                "reply_room": In(1),
                "weighings": Out(flow(layouts.SCAN)),
                "copying": Out(1),
                "address": Out(range(RING_SLOTS * BLOCK_BEATS)),
                "operations": Out(flow(layouts.OPERATION)),
                "freed": Out(layouts.BURST_COUNT_BITS),
                "keys_done": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        step, coming, row = self.step, self.records.p, self.step.row_beats
        active, round_, now = Signal(), Signal(), Signal(layouts.RECORD)
        index, left = Signal(range(CHANNELS * BLOCK_BEATS)), Signal(range(CHANNELS * BLOCK_BEATS))
        run_at = Signal.like(self.address)
        last = left == 0
        once = now.kind.matches(Kind.STEPS, Kind.COPY)
        last_round = once | (round_ == step.last_query.round)
        goes_on = (now.kind == Kind.STEPS) | (now.kind == Kind.ORIGIN) & ~step.dense
        ends = active & last & last_round & ~goes_on

        is_value = coming.kind.matches(Kind.VALUE, Kind.MEAN)
        allowed = Mux(
            coming.kind == Kind.COPY,
            self.reply_room,
            Mux(is_value, self.values_open, self.keys_open),
        )
        m.d.comb += self.records.ready.eq((~active | ends) & allowed)
        one_row, two_rows, codes = (register(m, (row << by) - 1) for by in (0, 1, _CHANNEL_BITS))

        def begin(kind: Any) -> list[Any]:
            # A mean takes as long as the scan of its page.
            usual = Mux(kind.matches(Kind.MEAN, Kind.COPY), GROUPS - 1, one_row)
            wide = Mux(kind.matches(Kind.SURE_KEY, Kind.ORIGIN), two_rows, usual)
            return [index.eq(0), left.eq(Mux(kind == Kind.CODES, codes, wide))]

        m.d.sync += [index.eq(index + 1), left.eq(left - 1)]
        with m.If(self.records.valid & self.records.ready):
            m.d.sync += [active.eq(1), now.eq(coming), round_.eq(0), *begin(coming.kind)]
            m.d.sync += run_at.eq(now.stop.shift_left(_WITHIN_BITS))
        with m.Elif(ends):
            m.d.sync += active.eq(0)
        with m.Elif(active & last & ~last_round):
            m.d.sync += [round_.eq(1), *begin(now.kind)]
        with m.Elif(active & last):
            following = Mux(now.kind == Kind.STEPS, Kind.ORIGIN, Kind.CODES)
            m.d.sync += [now.kind.eq(following), round_.eq(0), *begin(following)]
            m.d.sync += run_at.eq(run_at + Mux(now.kind == Kind.STEPS, row, row << 1))

        is_mean, is_codes = now.kind == Kind.MEAN, now.kind == Kind.CODES
        in_first_row = index < row
        part = Mux(is_codes, index[_CHANNEL_BITS:], Mux(in_first_row, index, index - row))
        operation = record(
            m,
            layouts.OPERATION,
            kind=now.kind,
            token=now.token,
            round=round_,
            part=part,
            channel=index,
            low=now.kind.matches(Kind.SURE_KEY, Kind.ORIGIN) & in_first_row,
            first=index == 0,
            last=Mux(is_mean, index == one_row, last),
        )
        is_due = active & (in_first_row | ~is_mean)
        drive(m, self.operations, Timeline(m, Moment(is_due, operation))[1 + self.wait])
        address = (run_at + index)[: len(self.address)]
        waiting = self.records.valid & is_value & ~self.values_open & ~active
        m.d.comb += [
            self.address.eq(delay(m, address, 1 + self.wait)),
            self.keys_done.eq(delay_flag(m, waiting, 1 + self.wait)),
            self.copying.eq(active & (now.kind == Kind.COPY)),
        ]
        stop = delay(m, now.stop, 1 + self.wait)
        with m.If(delay_flag(m, ends, 1 + self.wait)):
            m.d.sync += self.freed.eq(stop)

        # A value's one scan comes in its run's last cycle, so that any two weights are four apart.
        weighing = record(
            m,
            layouts.SCAN,
            purpose=Pass.WEIGH,
            page=now.token.page,
            group=Mux(is_mean, index, now.token.group),
            round=round_,
            mask=Mux(is_mean, -1, 1 << now.token.lane),
            doubted=is_mean,
            first=~is_mean | (index == 0),
            last=last,
            opens=~is_mean & is_zero(now.token),
        )
        weighs = active & (is_mean | (now.kind == Kind.VALUE) & last)
        drive(m, self.weighings, Timeline(m, Moment(weighs, weighing))[1])
        return m
