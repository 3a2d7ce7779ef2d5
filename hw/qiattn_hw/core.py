"""The whole core: the datapath behind its three AXI interfaces."""

from amaranth import Module, Mux, ResetInserter
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from qiattn.registers import core_map
from qiattn.tile import FAULT_CAUSES
from qiattn_hw.bus.axi import LITE, tile_stream
from qiattn_hw.bus.control import Control
from qiattn_hw.bus.egress import Egress
from qiattn_hw.bus.intake import Intake
from qiattn_hw.datapath import Datapath
from qiattn_hw.flow.pipeline import delay_flag
from qiattn_hw.sizes import Sizes


class Core(wiring.Component):
    """Tiles of binary16 logits in, and of binary16 probabilities out: see :mod:`qiattn.tile`.

    Parameters:
        sizes: the lanes, the longest row, and how much the buffers and tables hold.

    Members:
        requests, replies: AXI4-Stream.
        control: AXI4-Lite.
        irq: a level interrupt, active high.
    """

    def __init__(self, *, sizes: Sizes) -> None:
        self.sizes, self.geometry = sizes, sizes.geometry
        super().__init__(
            {
                "requests": In(tile_stream(self.geometry.lanes)),
                "replies": Out(tile_stream(self.geometry.lanes)),
                "control": In(LITE),
                "irq": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.control = control = Control(registers=core_map(self.geometry))
        intake = Intake(sizes=self.sizes)
        datapath = Datapath(sizes=self.sizes)
        egress = Egress(lanes=self.geometry.lanes, rows_in_flight=self.sizes.rows_in_flight)

        discard = delay_flag(m, control.commands.discard)
        abort = delay_flag(m, control.commands.reset | control.commands.discard)
        m.submodules.intake = ResetInserter(discard)(intake)
        m.submodules.datapath = ResetInserter(abort)(datapath)
        m.submodules.egress = ResetInserter(discard)(egress)

        connect(m, flipped(self.control), control.bus)
        connect(m, flipped(self.requests), intake.packets)
        connect(m, intake.logits, datapath.logits)
        connect(m, intake.rows, datapath.rows)
        connect(m, datapath.probs, egress.probs)
        connect(m, datapath.row_end, egress.row_end)
        connect(m, egress.packets, flipped(self.replies))
        m.d.comb += [
            intake.abort.eq(abort | egress.closing),
            intake.beat_room.eq(datapath.beat_room),
            intake.row_room.eq(datapath.row_room),
            datapath.claim_beat.eq(intake.claim_beat),
            datapath.claim_row.eq(intake.claim_row),
            datapath.output_room.eq(egress.room),
            egress.opened.eq(intake.opened),
            egress.abort.eq(abort),
            self.irq.eq(control.irq),
        ]

        status, reported = egress.statuses.p, egress.statuses.valid
        replies, events, increments = self.replies, control.events, control.increments
        m.d.comb += [
            control.busy.eq(egress.busy),
            events.done.eq(replies.valid & replies.ready & replies.p.last),
            events.bad_logit.eq(reported & status.bad_logit),
            *(events[f.name.lower()].eq(reported & (status.fault == f)) for f in FAULT_CAUSES),
            increments.cycles.eq(egress.busy | intake.opened),
            increments.rows.eq(intake.lengths.valid),
            increments.elements.eq(Mux(intake.lengths.valid, intake.lengths.p, 0)),
            increments.stalls.eq(replies.valid & ~replies.ready),
            increments.errors.eq(reported & (status.bad_logit | status.fault.any())),
        ]
        return m
