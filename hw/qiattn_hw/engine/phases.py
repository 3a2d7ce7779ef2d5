"""Leads each key/value head through its step."""

from amaranth import Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import PAGES, Kind, Pass, ends_run
from qiattn_hw.engine.scanner import Scanner
from qiattn_hw.engine.slice.lanes import Lanes
from qiattn_hw.engine.slice.slice import Slice
from qiattn_hw.flow.pipeline import delay_flag, flow
from qiattn_hw.flow.timeline import Timeline

# The first scans of the next pass are already on their way when Z comes.
_WAIT_FOR_Z = Lanes.LATENCY - Lanes.Z_NEEDED


class Phases(wiring.Component):
    """Estimating follows the screen, and normalising follows the fetched keys, so both are hidden.

    Members:
        step: its sizes.
        wants_queries, loaded: to and from the intake.
        operations, keys_done: as the slices get them.
        keys_open, values_open: for the sequencer.
        passes, settled: for the scanner.
        amplified: from the amplifier.
        unload, unloaded: to and from the unloader.
        finished: the last head's outputs are in the reply.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "step": In(layouts.STEP),
                "wants_queries": Out(1),
                "loaded": In(1),
                "operations": In(flow(layouts.OPERATION)),
                "keys_done": In(1),
                "keys_open": Out(1),
                "values_open": Out(1),
                "passes": Out(stream.Signature(layouts.SCAN["purpose"].shape)),
                "settled": Out(range(PAGES)),
                "amplified": In(1),
                "unload": Out(1),
                "unloaded": In(1),
                "finished": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        step, passes = self.step, self.passes
        # A scan reads its scores some cycles after the scanner sees that they are settled.
        lag = Slice.SETTLED - Scanner.LATENCY - 2
        done = Timeline(m, self.operations)[lag]
        token, last_round = done.p.token, done.p.round == step.last_query.round
        is_newest = last_round & (token.as_value() == step.newest.as_value())
        page_done = ends_run(done, Kind.CODES) | ends_run(done, Kind.ORIGIN) & step.dense
        with m.If(delay_flag(m, self.keys_done, lag)):
            m.d.sync += self.settled.eq(PAGES - 1)
        with m.Elif(last_round & (page_done | ends_run(done, Kind.KEY))):
            m.d.sync += self.settled.eq(token.page + page_done)

        head, waited = Signal.like(step.last_head), Signal(range(_WAIT_FOR_Z + 1))
        m.d.sync += [waited.eq(0), self.unload.eq(0), self.finished.eq(0)]

        def start(purpose: Pass, then: str) -> None:
            m.d.comb += [passes.valid.eq(1), passes.p.eq(purpose)]
            with m.If(passes.ready):
                m.next = then

        def wait_for_z(then: str) -> None:
            m.d.sync += waited.eq(waited + passes.ready)
            with m.If(waited == _WAIT_FOR_Z):
                m.next = then

        with m.FSM():
            with m.State("queries"):
                m.d.comb += self.wants_queries.eq(1)
                m.d.sync += [self.settled.eq(0), self.keys_open.eq(self.loaded)]
                with m.If(self.loaded):
                    m.next = "sure keys"
            with m.State("sure keys"), m.If(ends_run(done, Kind.SURE_KEY) & is_newest):
                m.next = "estimate"
            with m.State("estimate"):
                start(Pass.ESTIMATE, then="estimating")
            with m.State("estimating"):
                wait_for_z(then="select")
            with m.State("select"):
                m.d.sync += self.settled.eq(0)
                start(Pass.SELECT, then="normalise")
            with m.State("normalise"):
                start(Pass.NORMALISE, then="normalising")
            with m.State("normalising"):
                wait_for_z(then="mark")
            with m.State("mark"):
                start(Pass.MARK, then="amplifying")
            with m.State("amplifying"), m.If(self.amplified):
                m.d.sync += [self.keys_open.eq(0), self.values_open.eq(1)]
                m.next = "values"
            with m.State("values"), m.If(ends_run(done, Kind.VALUE) & is_newest):
                m.d.sync += [self.values_open.eq(0), self.unload.eq(1)]
                m.next = "unloading"
            with m.State("unloading"), m.If(self.unloaded):
                m.d.sync += [head.eq(head + 1), self.finished.eq(head == step.last_head)]
                m.next = "queries"
        return m
