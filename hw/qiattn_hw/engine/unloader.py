"""The slices' sums of weighted values, as beats of the reply."""

from amaranth import Array, Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.data import ArrayLayout, StructLayout
from amaranth.lib.wiring import In, Out

from qiattn.engine import tiles
from qiattn_hw.arithmetic.binary16 import FixedToHalf
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BEAT_BITS, SLICES
from qiattn_hw.flow.pipeline import delay, flow, register
from qiattn_hw.flow.stage import record
from qiattn_hw.flow.timeline import Moment, Timeline

_PLACE = StructLayout({"slice": range(SLICES), "half": 1, "is_result": 1, "is_last": 1})
_PEEK_LATENCY = 2


class Unloader(wiring.Component):
    """:func:`qiattn.engine.arithmetic.output` for each query head, and then its result.

    Members:
        step: its sizes.
        start, done: for one key/value head. ``done`` comes with its last beat.
        room, claim: whether the reply can take another beat, and that one has set out.
        peek, outputs, results: to and from the slices.
        fetched_count: for the results.
        beats: for the reply.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "step": In(layouts.STEP),
                "start": In(1),
                "done": Out(1),
                "room": In(1),
                "claim": Out(1),
                "peek": Out(layouts.PEEK),
                "outputs": In(layouts.OUTPUTS).array(SLICES),
                "results": In(layouts.RESULT).array(SLICES),
                "fetched_count": In(layouts.RESULT["fetched"].shape),
                "beats": Out(flow(BEAT_BITS)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        active, head, beat = Signal(), Signal(layouts.HEAD), Signal(5)
        is_result = beat[1:] == self.step.row_beats
        is_last = is_result & (head.as_value() == self.step.last_query.as_value())
        m.d.comb += [
            self.claim.eq(active & self.room),
            self.peek.part.eq(beat[1:]),
            self.peek.round.eq(head.round),
        ]
        with m.If(self.start):
            m.d.sync += [active.eq(1), head.eq(0)]
        with m.Elif(self.claim):
            m.d.sync += [active.eq(~is_last), beat.eq(Mux(is_result, 0, beat + 1))]
            m.d.sync += head.eq(head.as_value() + is_result)
        fields = {"slice": head.slice, "half": beat[0], "is_result": is_result, "is_last": is_last}
        line = Timeline(m, Moment(self.claim, record(m, _PLACE, **fields)))

        place, half = line[_PEEK_LATENCY].p, ArrayLayout(layouts.OUTPUTS.elem_shape, tiles.LANES)
        choices = Array(
            each.as_value().word_select(upper, half.size)
            for each in self.outputs
            for upper in (0, 1)
        )
        halves = []
        for number, total in enumerate(half(register(m, choices[Cat(place.half, place.slice)]))):
            m.submodules[f"half{number}"] = convert = FixedToHalf()
            magnitude = register(m, total[:-1] ^ total[-1].replicate(len(total) - 1))
            m.d.comb += [convert.prob.eq(magnitude), convert.live.eq(1)]
            halves.append(Cat(convert.half[:-1], delay(m, total[-1], 1 + convert.LATENCY)))

        # A result is held from one to the next, which is longer than the conversion takes.
        result = Signal(layouts.RESULT, reset_less=True)
        with m.If(place.is_result):
            m.d.sync += result.eq(Array(each.as_value() for each in self.results)[place.slice])
            m.d.sync += result.fetched.eq(self.fetched_count)
        done = line[_PEEK_LATENCY + 2 + FixedToHalf.LATENCY]
        m.d.comb += [
            self.beats.valid.eq(done.valid),
            self.beats.p.eq(Mux(done.p.is_result, result.as_value(), Cat(halves))),
            self.done.eq(done.valid & done.p.is_last),
        ]
        return m
