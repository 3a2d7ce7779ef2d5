"""The marked share of a row, ``k / n``: the one number that sets how far a step turns."""

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.formats import COUNT_BITS, SHARE_FRAC
from qiattn.geometry import ROW_INTERVAL
from qiattn_hw import layouts
from qiattn_hw.arithmetic.divider import Divider
from qiattn_hw.flow.pacer import Pacer
from qiattn_hw.flow.pipeline import flow
from qiattn_hw.flow.row_tables import RowTables


class Share(wiring.Component):
    """:func:`qiattn.fixed.scalars.divide`, of the marked count by the whole count.

    Parameters:
        rows_in_flight: the most rows that may be in the datapath at once.

    Members:
        totals: each row's, from the marking pass.
        shares: each row's, at least ``ROW_INTERVAL`` cycles apart.
    """

    def __init__(self, *, rows_in_flight: int) -> None:
        self.rows_in_flight = rows_in_flight
        super().__init__({"totals": In(flow(layouts.TOTALS)), "shares": Out(flow(SHARE_FRAC + 1))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        tables = RowTables(m, self.rows_in_flight)
        m.submodules.pacer = pacer = Pacer(
            interval=ROW_INTERVAL, rows_in_flight=self.rows_in_flight
        )
        m.submodules.divider = divider = Divider(
            dividend=COUNT_BITS,
            fraction_bits=SHARE_FRAC,
            interval=ROW_INTERVAL,
            stages=(SHARE_FRAC + 2) // ROW_INTERVAL,
        )
        rest, marked = tables.store(
            self.totals.p.counts, write=self.totals.valid, read_at=pacer.row
        )
        m.d.comb += [
            pacer.arrived.eq(self.totals.valid),
            divider.input.valid.eq(pacer.start),
            divider.input.p.dividend.eq(marked),
            divider.input.p.divisor.eq(rest + marked),
            self.shares.valid.eq(divider.output.valid),
            self.shares.p.eq(divider.output.p),
        ]
        return m
