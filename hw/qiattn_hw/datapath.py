"""The four passes, with a buffer ahead of the last three and the scalar units between.

A softmax-only core has three passes: it does not mark.
"""

from itertools import pairwise
from typing import Any

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from qiattn.formats import HALF_BITS
from qiattn_hw import layouts
from qiattn_hw.flow.credits import Credits
from qiattn_hw.flow.pipeline import flow
from qiattn_hw.flow.row_buffer import RowBuffer
from qiattn_hw.passes.exponential import ExponentialPass
from qiattn_hw.passes.marking import MarkingPass
from qiattn_hw.passes.maximum import MaximumPass
from qiattn_hw.passes.output import OutputPass, SoftmaxOutputPass
from qiattn_hw.scalar.coefficients import Coefficients
from qiattn_hw.scalar.normaliser import Normaliser, SoftmaxNormaliser
from qiattn_hw.scalar.recurrence import Recurrence
from qiattn_hw.scalar.share import Share
from qiattn_hw.sizes import Sizes


class Datapath(wiring.Component):
    """:func:`qiattn.fixed.run`, under the rules in :mod:`qiattn_hw.flow.pipeline`.

    Members:
        beat_room, claim_beat, row_room, claim_row: credits for what comes in.
        logits, rows: from the intake.
        output_room: the egress can take what is started now.
        probs, row_end: to the egress.
    """

    def __init__(self, *, sizes: Sizes) -> None:
        self.sizes = sizes
        beats = flow(layouts.beat(HALF_BITS, sizes.geometry.lanes))
        super().__init__(
            {
                "beat_room": Out(1),
                "claim_beat": In(1),
                "row_room": Out(1),
                "claim_row": In(1),
                "logits": In(beats),
                "rows": In(flow(layouts.row(sizes.rows_in_flight))),
                "output_room": In(1),
                "probs": Out(beats),
                "row_end": Out(flow(layouts.ROW_END)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        lanes, rows_in_flight = self.sizes.geometry.lanes, self.sizes.rows_in_flight
        m.submodules.maximum = maximum = MaximumPass(lanes=lanes)
        m.submodules.exponential = exponential = ExponentialPass(lanes=lanes)
        connect(m, flipped(self.logits), maximum.input)
        logits = self._buffer(m, "logits", flipped(self.logits), maximum.maximum, exponential)
        rest = self._normalise if self.sizes.geometry.softmax_only else self._amplify
        buffers, output = rest(m, exponential)
        connect(m, output.output, flipped(self.probs))
        connect(m, output.row_end, flipped(self.row_end))

        m.submodules.row_credits = row_credits = Credits(places=rows_in_flight)
        m.d.comb += [
            row_credits.claim.eq(self.claim_row),
            row_credits.release.eq(self.row_end.valid),
            self.row_room.eq(row_credits.available),
            logits.claim.eq(self.claim_beat),
            self.beat_room.eq(logits.room),
            buffers[-1].may_issue.eq(self.output_room),
        ]
        for upstream, downstream in pairwise([logits, *buffers]):
            m.d.comb += [
                upstream.may_issue.eq(downstream.room),
                downstream.claim.eq(upstream.issue),
            ]
        return m

    def _amplify(self, m: Module, exponential: ExponentialPass) -> tuple[list[RowBuffer], Any]:
        """All that follows the exponential. Gives its buffers in order, and its last pass."""
        lanes, rows_in_flight = self.sizes.geometry.lanes, self.sizes.rows_in_flight
        m.submodules.normaliser = normaliser = Normaliser(rows_in_flight=rows_in_flight)
        m.submodules.marking = marking = MarkingPass(lanes=lanes)
        m.submodules.share = share = Share(rows_in_flight=rows_in_flight)
        m.submodules.recurrence = recurrence = Recurrence(rows_in_flight=rows_in_flight)
        m.submodules.coefficients = coefficients = Coefficients(rows_in_flight=rows_in_flight)
        m.submodules.output = output = OutputPass(lanes=lanes)

        connect(m, exponential.energy, normaliser.energy)
        amplitudes = self._buffer(m, "amplitudes", exponential.output, normaliser.tickets, marking)
        for unit in (normaliser, recurrence, coefficients):
            connect(m, flipped(self.rows), unit.rows)
        for unit in (share, recurrence, coefficients):
            connect(m, marking.totals, unit.totals)
        connect(m, share.shares, recurrence.shares)
        connect(m, recurrence.progress, coefficients.progress)
        m.d.comb += coefficients.done.eq(recurrence.done)
        marked = self._buffer(
            m, "marked", marking.output, coefficients.tickets, output, slack=self.sizes.slack_beats
        )
        return [amplitudes, marked], output

    def _normalise(self, m: Module, exponential: ExponentialPass) -> tuple[list[RowBuffer], Any]:
        """The same for a softmax-only core."""
        normaliser = SoftmaxNormaliser(rows_in_flight=self.sizes.rows_in_flight)
        output = SoftmaxOutputPass(lanes=self.sizes.geometry.lanes)
        m.submodules.normaliser, m.submodules.output = normaliser, output
        connect(m, exponential.energy, normaliser.energy)
        connect(m, flipped(self.rows), normaliser.rows)
        amplitudes = self._buffer(m, "amplitudes", exponential.output, normaliser.tickets, output)
        return [amplitudes], output

    def _buffer(
        self, m: Module, name: str, beats: Any, tickets: Any, reader: Any, *, slack: int = 0
    ) -> RowBuffer:
        buffer = RowBuffer(
            beat=beats.p.shape(),
            ticket=tickets.p.shape(),
            depth=self.sizes.buffer_beats,
            rows_in_flight=self.sizes.rows_in_flight,
            slack=slack,
        )
        m.submodules[name] = buffer
        connect(m, beats, buffer.input)
        connect(m, tickets, buffer.tickets)
        connect(m, buffer.output, reader.input)
        m.d.comb += reader.ticket.eq(buffer.ticket)
        return buffer
