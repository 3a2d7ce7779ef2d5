"""A page's estimates from its codes, a channel in each cycle, and the doubt about them."""

from amaranth import Array, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.data import ArrayLayout
from amaranth.lib.wiring import In, Out

from qiattn.engine import formats as f
from qiattn.search import PAGE
from qiattn_hw.arithmetic.octaves import LOG_LATENCY, log2, look_up, saturate
from qiattn_hw.arithmetic.reduce import accumulate, add_choice
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import GROUPS, LANES, Kind, ends_run, is_kind
from qiattn_hw.flow.pipeline import delay_flag, flow, register
from qiattn_hw.flow.timeline import Timeline

OFFSETS = ArrayLayout(signed(f.LOGIT_BITS), LANES)


class Screen(wiring.Component):
    """Every token of the page has an accumulator, which adds its code times the channel's slope.

    Members:
        operations, beat_sum: together. For codes, the sum is the slope before it is rounded.
        codes: the beat, ``CODES_DELAY`` cycles after its operation.
        offsets: what to add to the page's base, a group in each cycle, starting ``LATENCY`` cycles
            after the run's last operation. At other times they are 0.
        doubt: ``DOUBT_LATENCY`` cycles after that operation.
    """

    CODES_DELAY, LATENCY = 3, 5
    DOUBT_LATENCY = 6 + LOG_LATENCY

    def __init__(self) -> None:
        super().__init__(
            {
                "operations": In(flow(layouts.OPERATION)),
                "beat_sum": In(layouts.BEAT_SUM),
                "codes": In(ArrayLayout(2, PAGE)),
                "offsets": Out(OFFSETS),
                "doubt": Out(layouts.DOUBT),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        line, drop = Timeline(m, self.operations), f.TERM_FRAC - f.OCTAVE_FRAC
        rounded = register(m, (self.beat_sum + (1 << drop - 1)).shift_right(drop))
        slope = register(m, saturate(rounded, f.SLOPE_BITS))
        plus, minus = register(m, slope), register(m, -slope)

        before = line[self.CODES_DELAY - 1]
        ends = delay_flag(m, ends_run(before, Kind.CODES))
        goes_on = delay_flag(m, is_kind(before, Kind.CODES) & ~before.p.last)
        finished = []
        for code in self.codes:
            # A code is signed: 0, 1, -2 or -1. Only a wild page's sum can overflow.
            term = Mux(code[1], Mux(code[0], minus, minus << 1), Mux(code[0], plus, 0))
            so_far = Signal(signed(f.LOGIT_BITS), reset_less=True)
            total = add_choice(so_far, term)[: f.LOGIT_BITS]
            m.d.sync += so_far.eq(Mux(goes_on, total, 0))
            finished.append(register(m, total, enable=ends))

        group, draining = Signal(range(GROUPS)), Signal()
        m.d.sync += [group.eq(group + draining), draining.eq(ends | draining & ~group.all())]
        for lane, offset in enumerate(self.offsets):
            m.d.comb += offset.eq(
                register(m, Array(finished[lane::LANES])[group], keep_if=draining)
            )

        square = register(m, (plus * plus)[: 2 * f.SLOPE_BITS - 1])
        # With a reset, this cannot become a shift-register LUT, which is slow to fan out.
        first = delay_flag(m, line[3].p.first)
        squares = accumulate(m, square, first=first, width=len(square) + 7)
        index = log2(m, squares)[f.DOUBT_DROP :]
        m.d.sync += [
            self.doubt.doubt.eq(look_up(m, f.DOUBTS, index[:8])),
            self.doubt.wild.eq(index >= len(f.DOUBTS)),
        ]
        return m
