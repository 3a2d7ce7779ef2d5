"""Makes the scans of each pass over the scores, and keeps which tokens were selected."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import GROUPS, LANES, PAGES, SLICES, Pass, is_pass
from qiattn_hw.engine.slice.lanes import Lanes
from qiattn_hw.engine.slice.slice import Slice
from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import delay, flow, register
from qiattn_hw.flow.stage import record
from qiattn_hw.flow.timeline import Moment, Timeline, drive


class Scanner(wiring.Component):
    """A pass takes a cycle for each group and round, and follows the scores as they are written.

    Both rounds of a page come together, except in the marking pass, which sums a round at a time.

    Members:
        step: its sizes.
        passes: the next pass. It is taken once the last has made all its scans.
        settled: the coded pages whose scores are written.
        weighings: from the sequencer, outside any pass. They are scans ``LATENCY`` cycles later.
        scans, wanted: to and from the slices.
        fetched: each group's tokens that any query head wants, or that are sure.
        fetched_count: their number.
    """

    LATENCY = 2

    def __init__(self) -> None:
        super().__init__(
            {
                "step": In(layouts.STEP),
                "passes": In(stream.Signature(layouts.SCAN["purpose"].shape)),
                "settled": In(range(PAGES)),
                "weighings": In(flow(layouts.SCAN)),
                "scans": Out(flow(layouts.SCAN)),
                "wanted": In(LANES).array(SLICES),
                "fetched": Out(flow(layouts.FETCHED)),
                "fetched_count": Out(layouts.RESULT["fetched"].shape),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        passing, weighing = Timeline(m, self._pass(m))[1], self.weighings
        fetched = self.fetched.p
        was_fetched = ram(
            m,
            fetched.mask,
            depth=PAGES * GROUPS,
            style="block",
            write=self.fetched.valid,
            write_at=Cat(fetched.group, fetched.page),
            read_at=Cat(weighing.p.group, weighing.p.page),
        )
        either = layouts.SCAN(Mux(weighing.valid, weighing.p.as_value(), passing.p.as_value()))
        valid, scan = Timeline(m, Moment(weighing.valid | passing.valid, either))[1]
        # The sequencer flags a mean as doubted. It stands for the tokens that were not fetched.
        narrowed = Signal(layouts.SCAN)
        m.d.comb += narrowed.eq(scan)
        with m.If((scan.purpose == Pass.WEIGH) & scan.doubted):
            m.d.comb += [narrowed.mask.eq(~was_fetched), narrowed.doubted.eq(0)]
        drive(m, self.scans, Timeline(m, Moment(valid, narrowed))[1])
        self._select(m)
        return m

    def _pass(self, m: Module) -> Moment:
        newest, last_round = self.step.newest, self.step.last_query.round
        active, purpose = Signal(), Signal.like(self.passes.p)
        page, group, round_ = Signal(range(PAGES)), Signal(range(GROUPS)), Signal()
        # The first token has no doubt, so the first pass gives it a run of its own.
        is_alone, opens, resting = Signal(), Signal(), Signal()
        is_newest, is_marking = page == newest.page, purpose == Pass.MARK
        follows = purpose.matches(Pass.ESTIMATE, Pass.NORMALISE)
        going = active & ~resting & (~follows | is_alone | is_newest | (page < self.settled))
        closes = is_newest & ~is_alone

        m.d.comb += self.passes.ready.eq(~active)
        m.d.sync += [resting.eq(0), group.eq(group + going)]
        with m.If(~active):
            m.d.sync += [active.eq(self.passes.valid), purpose.eq(self.passes.p), opens.eq(1)]
            m.d.sync += [page.eq(0), round_.eq(0), is_alone.eq(self.passes.p == Pass.ESTIMATE)]
        with m.Elif(going & group.all()):
            with m.If(closes & (round_ == last_round)):
                m.d.sync += active.eq(0)
            with m.Elif(is_marking & closes):
                # A sum needs a free cycle to start afresh in.
                m.d.sync += [page.eq(0), round_.eq(1), resting.eq(1)]
            with m.Elif(is_marking):
                m.d.sync += page.eq(page + 1)
            with m.Elif(round_ != last_round):
                m.d.sync += round_.eq(1)
            with m.Else():
                m.d.sync += [page.eq(page + ~is_alone), round_.eq(0), is_alone.eq(0), opens.eq(0)]

        partial = register(m, Cat(lane <= newest.lane for lane in range(LANES)))
        live = Mux(~is_newest | (group < newest.group), -1, Mux(group == newest.group, partial, 0))
        first_token = ~page.any() & ~group.any() & (purpose == Pass.ESTIMATE)
        scan = record(
            m,
            layouts.SCAN,
            purpose=purpose,
            page=page,
            group=group,
            round=round_,
            mask=Mux(is_alone, first_token, Cat(live[0] & ~first_token, live[1:LANES])),
            doubted=purpose.matches(Pass.ESTIMATE, Pass.SELECT) & ~is_alone & ~is_newest,
            first=~group.any(),
            last=group.all(),
            opens=opens,
            closes=closes,
        )
        return Moment(going, scan)

    def _select(self, m: Module) -> None:
        line, at = Timeline(m, self.scans), Slice.SCAN_DELAY + Lanes.WANTED_LATENCY
        last_query, wanted = self.step.last_query, Signal(LANES, reset_less=True)
        # A slice with no head in this round works on what an earlier step left.
        is_full_round = line[at].p.round != last_query.round
        union: Any = 0
        for number, mask in enumerate(self.wanted):
            union |= Mux(is_full_round | (number <= last_query.slice), mask, 0)
        m.d.sync += wanted.eq(union)

        now, out = line[at + 1], self.fetched
        scan = now.p
        mask = wanted | Mux(scan.round, delay(m, wanted, GROUPS), 0)
        mask |= ~scan.page.any() & ~scan.group.any()
        m.d.sync += [
            out.valid.eq(is_pass(now, Pass.SELECT) & (scan.round == last_query.round)),
            out.p.page.eq(scan.page),
            out.p.group.eq(scan.group),
            out.p.mask.eq(Mux(self.step.dense | scan.closes, scan.mask, mask)),
        ]
        members = register(m, sum(out.p.mask), keep_if=out.valid)
        counted = Mux(is_pass(now, Pass.ESTIMATE), 0, self.fetched_count + members)
        m.d.sync += self.fetched_count.eq(counted)
