"""The whole engine: its datapath behind its AXI interfaces."""

from amaranth import Module, Mux, ResetInserter
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from qiattn.engine import registers, tiles
from qiattn.engine.layout import BLOCK
from qiattn_hw.bus.axi import HP_BITS, HP_READ, HP_WRITE, LITE, tile_stream
from qiattn_hw.bus.control import Control
from qiattn_hw.engine.datapath import Datapath
from qiattn_hw.engine.intake import Intake
from qiattn_hw.engine.memory.masters import PORTS, Masters
from qiattn_hw.engine.replies import Replies
from qiattn_hw.flow.pipeline import delay_flag

_BLOCK_SHIFT = (BLOCK - 1).bit_length()


class Engine(wiring.Component):
    """Decode steps that search a cache in memory: see :mod:`qiattn.engine.tiles`.

    Parameters:
        datapath: its class. The proofs give one that has the ports and no logic.

    Members:
        requests, replies: AXI4-Stream.
        control: AXI4-Lite.
        reads, writes: AXI3 masters, for two of the Zynq's HP ports.
        irq: a level interrupt, active high.
    """

    def __init__(self, *, datapath: type[Datapath] = Datapath) -> None:
        self._datapath = datapath
        super().__init__(
            {
                "requests": In(tile_stream(tiles.LANES)),
                "replies": Out(tile_stream(tiles.LANES)),
                "control": In(LITE),
                "reads": Out(HP_READ).array(PORTS),
                "writes": Out(HP_WRITE),
                "irq": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.control = control = Control(registers=registers.MAP)
        intake = Intake()
        m.submodules.intake = ResetInserter(control.commands.discard)(intake)
        m.submodules.masters = masters = Masters()
        m.submodules.replies = replies = Replies(claims_past_room=Datapath.CLAIMS_PAST_ROOM)
        datapath = self._datapath()
        m.submodules.datapath = ResetInserter(delay_flag(m, replies.stop))(datapath)

        connect(m, flipped(self.control), control.bus)
        connect(m, flipped(self.requests), intake.packets)
        connect(m, intake.work, datapath.work)
        connect(m, intake.write_beats, masters.write_beats)
        connect(m, datapath.beats, replies.beats)
        connect(m, replies.packets, flipped(self.replies))
        connect(m, masters.writes, flipped(self.writes))
        for port in range(PORTS):
            connect(m, masters.reads[port], flipped(self.reads[port]))
            connect(m, masters.arrivals[port], datapath.arrivals[port])

        # All of a tile's writes come before its reads.
        writes, reads, commands = intake.bursts, datapath.bursts, control.commands
        m.d.comb += [
            masters.bursts.valid.eq(writes.valid | reads.valid),
            masters.bursts.p.eq(Mux(writes.valid, writes.p.as_value(), reads.p.as_value())),
            writes.ready.eq(masters.bursts.ready),
            reads.ready.eq(masters.bursts.ready),
            masters.cache.eq(intake.cache),
            masters.window.start.eq(control.settings.window_start[_BLOCK_SHIFT:]),
            masters.window.stop.eq(control.settings.window_stop[_BLOCK_SHIFT:]),
            masters.clear.eq(replies.stop),
            # A tile that opened as the intake was reset would never end.
            intake.may_open.eq(~replies.busy & ~commands.discard),
            intake.stop.eq(replies.stop),
            intake.doubt_packet.eq(commands.reset),
            intake.memory_idle.eq(masters.idle),
            datapath.room.eq(replies.room),
            replies.opened.eq(intake.opened),
            replies.finished.eq(intake.stored | datapath.finished),
            replies.fault.eq(Mux(masters.fault.any(), masters.fault, intake.fault)),
            replies.reset.eq(commands.reset),
            replies.discard.eq(commands.discard),
            replies.claim.eq(datapath.claim),
            replies.memory_idle.eq(masters.idle),
            self.irq.eq(control.irq),
        ]

        out, status, increments = self.replies, replies.statuses, control.increments
        written, port_bytes = self.writes.w, HP_BITS // 8
        m.d.comb += [
            control.busy.eq(replies.busy),
            control.events.done.eq(out.valid & out.ready & out.p.last),
            *(
                control.events[fault.name.lower()].eq(status.valid & (status.p == fault))
                for fault in tiles.FAULT_CAUSES
            ),
            increments.cycles.eq(replies.busy),
            increments.bytes_read.eq(port_bytes * sum(each.valid for each in masters.arrivals)),
            increments.bytes_written.eq(port_bytes * delay_flag(m, written.valid & written.ready)),
            increments.stalls.eq(out.valid & ~out.ready),
            increments.errors.eq(status.valid & status.p.any()),
        ]
        return m
