"""The steps of amplification for each query head, by the core's scalar units."""

from typing import Any

from amaranth import Array, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out, connect

from qiattn.engine.formats import MOST_GROUP
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import SLICES, is_zero
from qiattn_hw.engine.slice.slice import AMPLIFIED
from qiattn_hw.flow.pipeline import count, delay_flag, flow, register
from qiattn_hw.flow.stage import record
from qiattn_hw.flow.timeline import Moment, drive
from qiattn_hw.layouts import TOTALS, row
from qiattn_hw.scalar.coefficients import Coefficients
from qiattn_hw.scalar.recurrence import Recurrence
from qiattn_hw.scalar.share import Share


class Amplifier(wiring.Component):
    """Each query head is a row to the scalar units.

    Members:
        step: its sizes.
        settings: each head's, in order.
        marks: from all slices at once, for one round after the other.
        amplified: each head's, in order.
        done: the last head's have been given.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "step": In(layouts.STEP),
                "settings": In(flow(layouts.HEAD_SETTINGS)),
                "marks": In(flow(layouts.MARKS)).array(SLICES),
                "amplified": Out(flow(AMPLIFIED)),
                "done": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.share = share = Share(rows_in_flight=MOST_GROUP)
        m.submodules.recurrence = recurrence = Recurrence(rows_in_flight=MOST_GROUP)
        m.submodules.coefficients = coefficients = Coefficients(rows_in_flight=MOST_GROUP)

        given, is_given = self.settings.p.settings, self.settings.valid
        names = ("steps", "reverse", "rule", "weight", "spread", "limit")
        settings = record(
            m,
            row(MOST_GROUP),
            index=count(m, is_given, layouts.HEAD.size),
            # Rows share the recurrence only if they take equally many steps.
            opens_tile=is_zero(self.settings.p.head)
            | (given.steps != register(m, given.steps, enable=is_given)),
            **{name: given[name] for name in names},
        )
        totals = self._totals(m)
        drive(m, share.totals, totals)
        for unit in (recurrence, coefficients):
            drive(m, unit.rows, Moment(is_given, settings))
            drive(m, unit.totals, totals)
        connect(m, share.shares, recurrence.shares)
        connect(m, recurrence.progress, coefficients.progress)

        tickets, out = coefficients.tickets, self.amplified
        head, is_last = self._heads(m, tickets.valid)
        m.d.comb += [
            coefficients.done.eq(recurrence.done),
            out.valid.eq(tickets.valid),
            out.p.head.eq(head),
            out.p.coefficients.eq(tickets.p.coefficients),
            out.p.steps.eq(tickets.p.end.status.steps),
            self.done.eq(delay_flag(m, tickets.valid & is_last)),
        ]
        return m

    def _totals(self, m: Module) -> Moment:
        """The slices' marks, one in each cycle."""
        sending = Signal()
        head, is_last = self._heads(m, sending)
        m.d.sync += sending.eq(self.marks[0].valid | sending & ~is_last & ~head.slice.all())
        marks = register(m, Array(each.p.as_value() for each in self.marks)[head.slice])
        marks, totals = layouts.MARKS(marks), Signal(TOTALS, reset_less=True)
        tokens = register(m, self.step.newest.as_value() + 1)
        m.d.sync += [
            totals.sums.eq(marks.sums),
            totals.counts[0].eq(tokens - marks.count),
            totals.counts[1].eq(marks.count),
        ]
        return Moment(delay_flag(m, sending, 2), totals)

    def _heads(self, m: Module, advance: Any) -> tuple[Any, Any]:
        """A count that goes round the group's query heads, and whether it is at the last."""
        head = Signal(layouts.HEAD)
        is_last = head.as_value() == self.step.last_query.as_value()
        with m.If(advance):
            m.d.sync += head.eq(Mux(is_last, 0, head.as_value() + 1))
        return head, is_last
