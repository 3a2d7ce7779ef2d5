"""Between the recurrence and pass 4: from the gain of each sum to the output's constants."""

from amaranth import Module, Mux, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.fixed.scalars import FLOOR_DROP, WEIGHTED_DROP
from qiattn.formats import BLEND_BITS, OFFSET_BITS, OFFSET_FRAC, PSI_FRAC, SUM_BITS
from qiattn.geometry import ROW_INTERVAL
from qiattn_hw import layouts
from qiattn_hw.arithmetic.divider import Divider
from qiattn_hw.arithmetic.multiply import (
    MULTIPLY_LATENCY,
    SQUARE_LATENCY,
    multiply_add,
    square_add,
)
from qiattn_hw.flow.pacer import Pacer
from qiattn_hw.flow.pipeline import count, delay, delay_flag, flow, register
from qiattn_hw.flow.row_tables import RowTables

# A row is two jobs, unmarked and marked, through the same divider and multipliers.
_JOB_INTERVAL = ROW_INTERVAL // 2
_TAIL_LATENCY = MULTIPLY_LATENCY + SQUARE_LATENCY


class Coefficients(wiring.Component):
    """:func:`qiattn.fixed.scalars.coefficients`, and each row's status.

    Parameters:
        rows_in_flight: the most rows that may be in the datapath at once.

    Members:
        rows, totals: for each row, from the intake and the marking pass.
        progress, done: from the recurrence.
        tickets: for the output pass.
    """

    def __init__(self, *, rows_in_flight: int) -> None:
        self.rows_in_flight = rows_in_flight
        super().__init__(
            {
                "rows": In(flow(layouts.row(rows_in_flight))),
                "totals": In(flow(layouts.TOTALS)),
                "progress": In(flow(layouts.progress(rows_in_flight))),
                "done": In(1),
                "tickets": Out(flow(layouts.OUTPUT_TICKET)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        tables = RowTables(m, self.rows_in_flight)
        m.submodules.pacer = pacer = Pacer(
            interval=_JOB_INTERVAL, rows_in_flight=self.rows_in_flight, job_bits=1
        )
        m.submodules.divider = divider = Divider(
            dividend=signed(SUM_BITS + 1),
            fraction_bits=OFFSET_FRAC - PSI_FRAC,
            interval=_JOB_INTERVAL,
            stages=OFFSET_BITS // _JOB_INTERVAL,
        )
        gains = tables.recall(self.progress, "gains", pacer.row)
        counts = tables.store(self.totals.p.counts, write=self.totals.valid, read_at=pacer.row)
        m.d.comb += [
            pacer.arrived.eq(self.done),
            divider.input.valid.eq(pacer.start),
            divider.input.p.dividend.eq(Mux(pacer.job, gains[1], gains[0])),
            divider.input.p.divisor.eq(Mux(pacer.job, counts[1], counts[0])),
        ]

        finished = delay_flag(m, divider.output.valid, _TAIL_LATENCY)
        jobs = count(m, finished, 1 + tables.index_bits)
        row, marked = jobs[1:], jobs[0]
        offsets = count(m, divider.output.valid, 1 + tables.index_bits)
        shift, spread = (
            multiply_add(
                m,
                divider.output.p,
                tables.recall(self.rows, name, offsets[1:]),
                1 << WEIGHTED_DROP - 1,
            )[WEIGHTED_DROP : WEIGHTED_DROP + BLEND_BITS].as_signed()
            for name in ("weight", "spread")
        )
        floor = square_add(m, spread, 1 << FLOOR_DROP - 1)[FLOOR_DROP:]

        first, second = self.tickets.p.coefficients
        end = self.tickets.p.end
        m.d.comb += [
            second.shift.eq(delay(m, shift, SQUARE_LATENCY)),
            second.floor.eq(floor),
            first.eq(register(m, second, enable=finished)),
            self.tickets.valid.eq(finished & marked),
            end.status.steps.eq(tables.recall(self.progress, "steps", row)),
            *tables.recall_end(self.rows, row, end),
        ]
        return m
