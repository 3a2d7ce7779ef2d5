"""Table look-up with linear interpolation."""

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.data import ArrayLayout, StructLayout
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from qiattn.tables import Table
from qiattn_hw.arithmetic.multiply import MULTIPLY_LATENCY, multiply_add
from qiattn_hw.flow.pipeline import delay, register

_PORTS_PER_ROM = 2


class Interpolator(wiring.Component):
    """Evaluates a :class:`qiattn.tables.Table`. Two lanes share the ports of one block RAM.

    Parameters:
        table: the function.
        lanes: look-ups in each cycle.

    Members:
        complements: the arguments, with every bit inverted.
        results: ``LATENCY`` cycles later.
    """

    LATENCY = 1 + MULTIPLY_LATENCY

    def __init__(self, *, table: Table, lanes: int) -> None:
        self.table = table
        base_bits = int(table.bases.max()).bit_length()
        self.entry = StructLayout(
            {"base": base_bits, "slope": int(table.slopes.max()).bit_length()}
        )
        result_bits = base_bits + table.fraction_bits - table.drop_bits
        super().__init__(
            {
                "complements": In(ArrayLayout(table.argument_bits, lanes)),
                "results": Out(ArrayLayout(result_bits, lanes)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        table, cut = self.table, self.table.fraction_bits
        words = (table.bases | table.slopes << self.entry["slope"].offset).tolist()
        for lane, (complement, result) in enumerate(
            zip(self.complements, self.results, strict=True)
        ):
            if lane % _PORTS_PER_ROM == 0:
                m.submodules[f"rom{lane // _PORTS_PER_ROM}"] = rom = Memory(
                    shape=self.entry.size,
                    # An unused argument still reads a word, so no simulator makes it unknown.
                    depth=1 << table.argument_bits - cut,
                    init=words,
                    attrs={"rom_style": "block"},
                )
            port = rom.read_port()
            entry = self.entry(port.data)
            base = delay(m, entry.base, MULTIPLY_LATENCY - 1).shift_left(cut)
            line = multiply_add(m, entry.slope, register(m, complement[:cut]), base)
            m.d.comb += [port.addr.eq(complement[cut:]), result.eq(line[table.drop_bits :])]
        return m
