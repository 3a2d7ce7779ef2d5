"""Between passes 2 and 3: a row's scale and marking threshold."""

from typing import Any

from amaranth import C, Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.formats import ABSOLUTE_SCALE, ENERGY_BITS, ENERGY_MANTISSA_BITS, SCALE_FRAC, U_FRAC
from qiattn.tables import INVERSE_ROOT
from qiattn_hw import layouts
from qiattn_hw.arithmetic.interpolator import Interpolator
from qiattn_hw.arithmetic.multiply import MULTIPLY_LATENCY
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, register
from qiattn_hw.flow.row_tables import RowTables
from qiattn_hw.passes.marking import rescale

_SCALE_LATENCY = 3 + Interpolator.LATENCY


class Normaliser(wiring.Component):
    """:func:`qiattn.fixed.scalars.scale` and :func:`qiattn.fixed.scalars.threshold`.

    Parameters:
        rows_in_flight: the most rows that may be in the datapath at once.

    Members:
        rows: each row's settings, from the intake.
        energy: each row's ``Z``.
        tickets: ``LATENCY`` cycles after ``energy``.
    """

    LATENCY = _SCALE_LATENCY + MULTIPLY_LATENCY

    def __init__(self, *, rows_in_flight: int) -> None:
        self.rows_in_flight = rows_in_flight
        super().__init__(
            {
                "rows": In(flow(layouts.row(rows_in_flight))),
                "energy": In(flow(ENERGY_BITS)),
                "tickets": Out(flow(layouts.MARKING_TICKET)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        tables = RowTables(m, self.rows_in_flight)
        scale = _scale_of(m, self.energy.p)
        row = tables.count(delay_flag(m, self.energy.valid, _SCALE_LATENCY - 1))
        root, relative = (tables.recall(self.rows, name, row) for name in ("root", "relative"))
        m.d.comb += [
            self.tickets.valid.eq(delay_flag(m, self.energy.valid, self.LATENCY)),
            self.tickets.p.scale.eq(delay(m, scale, MULTIPLY_LATENCY)),
            self.tickets.p.threshold.eq(rescale(m, root, Mux(relative, scale, ABSOLUTE_SCALE))),
        ]
        return m


class SoftmaxNormaliser(wiring.Component):
    """The same for a softmax-only core, whose next pass needs the row's status and no threshold."""

    def __init__(self, *, rows_in_flight: int) -> None:
        self.rows_in_flight = rows_in_flight
        super().__init__(
            {
                "rows": In(flow(layouts.row(rows_in_flight))),
                "energy": In(flow(ENERGY_BITS)),
                "tickets": Out(flow(layouts.SOFTMAX_TICKET)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        tables = RowTables(m, self.rows_in_flight)
        nearly_ready = delay_flag(m, self.energy.valid, _SCALE_LATENCY - 1)
        m.d.comb += [
            self.tickets.valid.eq(delay_flag(m, nearly_ready)),
            self.tickets.p.scale.eq(_scale_of(m, self.energy.p)),
            *tables.recall_end(self.rows, tables.count(nearly_ready), self.tickets.p.end),
        ]
        return m


def _scale_of(m: Module, energy: Any) -> Any:
    """``1 / sqrt(energy)``, ``_SCALE_LATENCY`` cycles later."""
    m.submodules.table = table = Interpolator(table=INVERSE_ROOT, lanes=1)
    integer_pairs = range(2 * U_FRAC, ENERGY_BITS, 2)
    halvings = Signal(range(len(integer_pairs) + 1), reset_less=True)
    m.d.sync += halvings.eq(0)
    for place, bit in enumerate(integer_pairs, start=1):
        with m.If(energy[bit : bit + 2].any()):
            m.d.sync += halvings.eq(place)
    top = register(m, energy[2 * U_FRAC - ENERGY_MANTISSA_BITS :])
    mantissa = top.bit_select(Cat(C(0, 1), halvings), ENERGY_MANTISSA_BITS)
    m.d.comb += table.complements[0].eq(register(m, ~mantissa))
    return register(m, (table.results[0] >> delay(m, halvings, 1 + table.LATENCY))[:SCALE_FRAC])
