"""Every token's score: first its estimate, and then its logit if it is fetched."""

from amaranth import Array, Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.data import ArrayLayout
from amaranth.lib.wiring import In, Out

from qiattn.engine import formats as f
from qiattn_hw.arithmetic.octaves import saturate
from qiattn_hw.arithmetic.reduce import accumulate
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import GROUPS, PAGES, ROUNDS, Kind, ends_run, is_zero, page_address
from qiattn_hw.engine.slice.screen import OFFSETS, Screen
from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import flow, register
from qiattn_hw.flow.timeline import Timeline


class Scores(wiring.Component):
    """A page's *base* is its origin's logit. Its estimates and its keys' logits count from that.

    Members:
        biases: for each round, what is added to every logit.
        operations, beat_sum: together. A run's scores can be read ``SETTLED`` cycles after its end.
        offsets, new_doubt: from the screen.
        scans: what to read.
        scores, doubt: ``READ_LATENCY`` cycles later. The doubt is 0 where it does not apply.
    """

    SETTLED = Screen.LATENCY + 1 + GROUPS
    READ_LATENCY = 2

    def __init__(self) -> None:
        super().__init__(
            {
                "biases": In(ArrayLayout(signed(f.BASE_BITS), ROUNDS)),
                "operations": In(flow(layouts.OPERATION)),
                "beat_sum": In(layouts.BEAT_SUM),
                "offsets": In(OFFSETS),
                "new_doubt": In(layouts.DOUBT),
                "scans": In(flow(layouts.SCAN)),
                "scores": Out(layouts.SCORES),
                "doubt": Out(layouts.DOUBT),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        line, scan = Timeline(m, self.operations), self.scans.p

        def page_of(cycles: int) -> Cat:
            return page_address(line[cycles].p.token.page, line[cycles].p.round)

        dot = accumulate(m, self.beat_sum, first=line[0].p.first, width=len(self.beat_sum) + 4)
        dot = dot.shift_right(f.TERM_FRAC - f.OCTAVE_FRAC)
        dot = register(m, dot, keep_if=line[1].p.kind != Kind.CODES)
        logit = Signal(signed(f.BASE_BITS + 1), reset_less=True)
        base = ram(
            m,
            logit,
            depth=ROUNDS * PAGES,
            style="block",
            write=ends_run(line[3], Kind.ORIGIN),
            write_at=page_of(3),
            read_at=page_of(0),
        )
        is_wide = register(m, line[0].p.kind.matches(Kind.SURE_KEY, Kind.ORIGIN))
        bias = register(m, Array(self.biases)[line[0].p.round])
        m.d.sync += logit.eq(dot + register(m, Mux(is_wide, bias, base)))
        # A logit, or a page's base, which stays until all of its offsets have been added to it.
        held = register(
            m,
            saturate(logit, f.LOGIT_BITS),
            enable=ends_run(line[3], Kind.SURE_KEY, Kind.KEY, Kind.CODES),
        )

        done = line[Screen.LATENCY]
        token, round_ = Signal(layouts.TOKEN), Signal(range(ROUNDS))
        one_lane, draining = Signal(), Signal()
        m.d.sync += one_lane.eq(ends_run(done, Kind.SURE_KEY, Kind.KEY))
        with m.If(draining):
            m.d.sync += [token.group.eq(token.group + 1), draining.eq(~token.group.all())]
        with m.Else():
            m.d.sync += [token.eq(done.p.token), round_.eq(done.p.round)]
            m.d.sync += draining.eq(ends_run(done, Kind.CODES))
        for lane, (offset, score) in enumerate(zip(self.offsets, self.scores, strict=True)):
            # The first token has its logit already.
            estimates = draining & ~is_zero(token) if lane == 0 else draining
            stored = ram(
                m,
                register(m, held + offset),
                depth=ROUNDS * PAGES * GROUPS,
                style="block",
                write=estimates | one_lane & (token.lane == lane),
                write_at=Cat(token.group, token.page, round_),
                read_at=Cat(scan.group, scan.page, scan.round),
            )
            m.d.comb += score.eq(register(m, stored))

        doubt = ram(
            m,
            self.new_doubt,
            depth=ROUNDS * PAGES,
            style="block",
            write=ends_run(line[Screen.DOUBT_LATENCY], Kind.CODES),
            write_at=page_of(Screen.DOUBT_LATENCY),
            read_at=page_address(scan.page, scan.round),
        )
        m.d.comb += self.doubt.eq(register(m, doubt, keep_if=register(m, scan.doubted)))
        return m
